//! Runs the target suite on PostgreSQL.

use super::{TableContents, TestTarget, target_suite};
use crate::rig::{Database, Outcome, River};

target_suite!(|river: &mut River| Box::new(river.target.clone()) as Box<dyn TestTarget>);

impl TestTarget for Database {
    fn read(&self, schema: &str, table: &str) -> Outcome<TableContents> {
        let found = self.try_sql(&format!(
            r"SELECT format('SELECT json_build_object(''columns'', %L::json, ''rows'', coalesce(json_agg(ARRAY[%s]), ''[]''))
                             FROM %s', json_agg(attname ORDER BY attnum),
                            string_agg(format('%I::text', attname), ', ' ORDER BY attnum), attrelid::regclass)
              FROM pg_attribute WHERE attrelid = format('%I.%I', $n${schema}$n$, $n${table}$n$)::regclass
                                  AND attnum > 0 AND NOT attisdropped GROUP BY attrelid \gexec"
        ))?;
        serde_json::from_str(&found).map_err(|error| format!("{error}: {found}"))
    }
}
