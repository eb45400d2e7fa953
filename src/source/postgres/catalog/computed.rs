//! A user's query, described as if it were a view.

use std::collections::HashSet;

use tokio_postgres::{Column, Error as SqlError};

use super::{Catalog, Class, RawAttribute};
use crate::{
    model::{Error, Reason, Result, TableName},
    postgres::{Session, Side, SqlContext},
    source::postgres::poll::sql,
};

/// Changes with the query and with the columns that it gives.
pub fn query_digest(query: &str, columns: &[Column]) -> u32 {
    let columns =
        columns.iter().map(|column| format!("{}\0{}\0{}", column.name(), column.type_().oid(), column.type_modifier()));
    crc32fast::hash(columns.chain([query.to_owned()]).collect::<Vec<_>>().join("\0").as_bytes())
}

impl Catalog {
    /// Returns a made-up OID, which changes with the digest: columns of another query have nothing to do with these.
    /// The outer error is the session's.
    pub async fn add_query(
        &mut self,
        session: &Session,
        name: &TableName,
        query: &str,
    ) -> Result<Result<u32>, SqlError> {
        // Parsing locks the query's tables, and the stream waits meanwhile.
        let begin = format!("SAVEPOINT query; SET LOCAL lock_timeout = '500ms'; {}", sql::USUAL_PATH);
        session.batch_execute(&begin).await?;
        // By itself first, so that it is known to be one whole statement.
        let parsed = async {
            session.prepare(query).await?;
            session.prepare(&format!("SELECT * FROM {}", sql::subquery(query))).await
        };
        let statement = parsed.await.context(Side::Source, &format!("parse the query of {name}"));
        session.batch_execute("ROLLBACK TO query; RELEASE query").await?;
        Ok(statement.map_err(blame_query).and_then(|statement| {
            let (columns, mut names) = (statement.columns(), HashSet::new());
            if let Some(twice) = columns.iter().find(|column| !names.insert(column.name())) {
                let cause = format!("The query of {name} gives two columns named {}", twice.name());
                return Err(Error::new(Reason::InvalidSpec, cause, "Give each a name of its own with AS."));
            }
            if columns.is_empty() || !statement.params().is_empty() {
                let cause = format!("The query of {name} gives no columns, or has parameters");
                return Err(Error::new(Reason::InvalidSpec, cause, "Write one SELECT that runs as it stands."));
            }
            Ok(self.insert_query(name, query_digest(query, columns), columns))
        }))
    }

    fn insert_query(&mut self, name: &TableName, digest: u32, columns: &[Column]) -> u32 {
        let mut oid = digest;
        while self.classes.contains_key(&oid) {
            oid = oid.wrapping_add(1);
        }
        let attribute = |(column, id): (&Column, _)| RawAttribute {
            id,
            name: column.name().into(),
            type_oid: column.type_().oid(),
            type_modifier: column.type_modifier(),
            ..RawAttribute::default()
        };
        self.attributes.insert(oid, columns.iter().zip(1..).map(attribute).collect());
        let class = Class {
            oid,
            name: name.clone(),
            parent: None,
            from_extension: false,
            owned: false,
            partitioned: false,
            logged: false,
            attachment: 0,
            filenode: 0,
            last_attribute: columns.len() as i16,
            identity: 0,
            partition_key: Vec::new(),
            readable: true,
            row_security: false,
            definition: Some(digest),
            rule_version: None,
            inherits: Vec::new(),
            toast: 0,
        };
        self.classes.insert(oid, class);
        oid
    }
}

fn blame_query(error: Error) -> Error {
    match error.reason {
        Reason::StatementFailed => Error::new(Reason::InvalidSpec, error.cause, "Correct query in the River's tables."),
        _ => error,
    }
}
