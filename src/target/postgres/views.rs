//! Finds the views that users have built on a table, and writes the SQL that creates them again.

use super::{LoadContext, Postgres};
use crate::{
    model::{Result, Table},
    postgres::qualified,
};

/// The views that use one of the columns `$2` of the table `$1`, and the views on those. With `$3`, a view that uses a
/// whole row counts too, for which the catalog records no columns. Each view comes after those that it reads.
const DEPENDENT_VIEWS: &str = "
    WITH RECURSIVE uses AS (
        SELECT ev_class AS view, refobjid AS relation, refobjsubid AS number, r.oid AS rule
        FROM pg_depend d JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
        WHERE refclassid = 'pg_class'::regclass AND ev_type = '1' AND ev_class <> refobjid
    ), found (view, depth) AS (
        SELECT view, 1 FROM uses LEFT JOIN pg_attribute ON (attrelid, attnum) = (relation, number)
        WHERE relation = to_regclass($1) AND ($2::text[] IS NULL OR attname::text = ANY ($2) OR $3 AND EXISTS (
            SELECT FROM pg_rewrite r WHERE r.oid = rule AND ev_action::text LIKE '%:varattno 0 %'))
        UNION
        SELECT uses.view, depth + 1 FROM found JOIN uses ON relation = found.view WHERE depth < 100)
    SELECT c.oid, c.oid::regclass::text, relkind = 'm', relkind = 'm' AND relispopulated, is_direct,
           CASE WHEN current_setting('server_version_num')::int >= 170000 AND relkind = 'm'
                THEN has_table_privilege(c.oid, 'MAINTAIN') ELSE pg_has_role(relowner, 'USAGE') END,
           coalesce('WITH (' || array_to_string(reloptions, ', ') || ')', ''), rtrim(pg_get_viewdef(c.oid), ';')
    FROM (SELECT view, max(depth) AS depth, min(depth) = 1 AS is_direct FROM found GROUP BY view) f
    JOIN pg_class c ON c.oid = view ORDER BY depth, 2";

/// The statements that give a new view what the view `$1` has besides its query. A new view gets the role's default
/// privileges, so those are revoked first.
const VIEW_PROPERTIES: &str = "
    WITH v AS (SELECT *, oid::regclass::text AS name, CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END AS kind
               FROM pg_class WHERE oid = $1),
    acls AS (SELECT '' AS columns, relacl AS acl FROM v
             UNION ALL SELECT format('(%I)', attname), attacl FROM pg_attribute WHERE attrelid = $1),
    statements (step, sql) AS (
        SELECT 1, format('REVOKE ALL ON %s FROM %s', name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM v, pg_default_acl, aclexplode(defaclacl)
        WHERE pg_get_userbyid(defaclrole) = current_user AND defaclobjtype = 'r' AND grantee <> defaclrole
        UNION ALL SELECT 2, format('ALTER %s %s SET TABLESPACE %I', kind, name, spcname)
        FROM v JOIN pg_tablespace t ON t.oid = reltablespace
        UNION ALL SELECT 3, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = $1
        UNION ALL SELECT 4, format('ALTER %s %s OWNER TO %s', kind, name, relowner::regrole) FROM v
        UNION ALL SELECT 5, format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, name,
                                   CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                   CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
        FROM v, acls, aclexplode(acl)
        UNION ALL SELECT 6, format('COMMENT ON %s IS %L',
                                   CASE objsubid WHEN 0 THEN kind || ' ' || name ELSE format('COLUMN %s.%I', name, attname) END,
                                   description)
        FROM v JOIN pg_description ON (classoid, objoid) = ('pg_class'::regclass, v.oid)
        LEFT JOIN pg_attribute ON (attrelid, attnum) = (v.oid, objsubid))
    SELECT string_agg(sql, '; ' ORDER BY step),
           EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1) OR EXISTS (SELECT FROM pg_attrdef WHERE adrelid = $1)
               OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1 AND ev_type <> '1')
               OR EXISTS (SELECT FROM pg_seclabel WHERE (classoid, objoid) = ('pg_class'::regclass, $1))
    FROM statements";

pub struct View {
    pub oid: u32,
    /// Quoted, and with its schema.
    pub name: String,
    is_materialized: bool,
    /// It is a materialized view that holds rows.
    pub has_rows: bool,
    /// It reads the table itself, and not only through other views.
    pub is_direct: bool,
    pub may_refresh: bool,
    options: String,
    pub query: String,
}

/// Which uses of a table to look for.
#[derive(Clone, Copy)]
pub enum Use<'a> {
    Any,
    /// The uses that keep PostgreSQL from dropping the column, or changing its type.
    Column(&'a str),
    /// The uses through which a view may get the values of these columns.
    Values(&'a [String]),
}

impl View {
    fn kind(&self) -> &'static str {
        if self.is_materialized { "MATERIALIZED VIEW" } else { "VIEW" }
    }

    pub fn drop_statement(&self) -> String {
        format!("DROP {} {}", self.kind(), self.name)
    }

    /// Returns the statement that makes the view read `value` in place of `column`, whose name must be a plain word
    /// that nothing else in the query has. `None` for a materialized view, whose query cannot be changed.
    pub fn replace_column(&self, column: &str, value: &str) -> Option<String> {
        let Self { name, options, query, .. } = self;
        let query = with_column_replaced(query, column, value);
        (!self.is_materialized).then(|| format!("CREATE OR REPLACE VIEW {name} {options} AS {query}"))
    }
}

pub fn names(views: &[View]) -> String {
    views.iter().map(|view| view.name.as_str()).collect::<Vec<_>>().join(", ")
}

fn with_column_replaced(query: &str, column: &str, value: &str) -> String {
    let mut pieces: Vec<_> = query.split(column).collect();
    let last = pieces.pop().unwrap_or_default();
    pieces.into_iter().flat_map(|piece| [without_qualifier(piece), value]).chain([last]).collect()
}

/// Removes the `orders.` or `"My orders".` with which the text ends, if it does.
fn without_qualifier(text: &str) -> &str {
    let Some(mut text) = text.strip_suffix('.') else { return text };
    // A doubled quote within the name looks like a second quoted name before it.
    while let Some((before, _)) = text.strip_suffix('"').and_then(|open| open.rsplit_once('"')) {
        text = before;
    }
    text.trim_end_matches(|character: char| character.is_ascii_alphanumeric() || character == '_')
}

impl Postgres {
    pub(super) async fn views_on(&self, table: &Table, used: Use<'_>) -> Result<Vec<View>> {
        let (columns, whole_rows) = match used {
            Use::Any => (None, false),
            Use::Column(column) => (Some(vec![column.to_owned()]), false),
            Use::Values(columns) => (Some(columns.to_vec()), true),
        };
        let rows = self.session.query(DEPENDENT_VIEWS, &[&qualified(&table.target), &columns, &whole_rows]).await;
        let view = |row: &tokio_postgres::Row| {
            Ok(View {
                oid: row.try_get(0)?,
                name: row.try_get(1)?,
                is_materialized: row.try_get(2)?,
                has_rows: row.try_get(3)?,
                is_direct: row.try_get(4)?,
                may_refresh: row.try_get(5)?,
                options: row.try_get(6)?,
                query: row.try_get(7)?,
            })
        };
        rows.and_then(|rows| rows.iter().map(view).collect()).load_context(table)
    }

    /// Returns the statements that create a view again, a materialized one without its rows. `None` if the view has
    /// triggers, rules, defaults or security labels, which would be lost.
    pub(super) async fn create_statements(&self, table: &Table, view: &View) -> Result<Option<String>> {
        let row = self.session.query_one(VIEW_PROPERTIES, &[&view.oid]).await;
        let (properties, has_more): (String, bool) =
            row.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?))).load_context(table)?;
        let View { name, options, query, .. } = view;
        let no_data = if view.is_materialized { "WITH NO DATA" } else { "" };
        Ok((!has_more).then(|| format!("CREATE {} {name} {options} AS {query} {no_data}; {properties}", view.kind())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_is_replaced_together_with_its_qualifier() {
        let query = r#"SELECT gone AS a, o_1.gone AS b, "x"."y", lower("My ""o"".".gone) AS c FROM o_1"#;
        let replaced = r#"SELECT NULL AS a, NULL AS b, "x"."y", lower(NULL) AS c FROM o_1"#;
        assert_eq!(with_column_replaced(query, "gone", "NULL"), replaced);
    }
}
