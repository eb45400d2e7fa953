//! The fields of a River's table that make it differ from its source.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{River, SecretKey};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Shaping {
    /// A condition in the source's SQL, such as region = 'EU'. Only rows that meet it are in the target. Changing it
    /// reloads the table.
    #[serde(rename = "where")]
    #[schemars(length(min = 1))]
    pub filter: Option<String>,
    /// One table in the target for all that have this value. The column __source names each row's source table, and
    /// joins the key.
    #[schemars(length(min = 1))]
    pub merge_into: Option<String>,
    /// Exceptions only: all other columns are copied. Entries that match one table are merged by name.
    pub columns: Option<Vec<Column>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Column {
    /// The column's exact name in the source, with no quotes. With expression or sourceExpression, a new column's.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The column's name in the target.
    #[schemars(length(min = 1))]
    pub target_name: Option<String>,
    /// A PostgreSQL type to cast it to, such as numeric(12,2). Each target holds that as it holds a source's column
    /// of the type.
    #[serde(rename = "type")]
    #[schemars(length(min = 1))]
    pub sql_type: Option<String>,
    /// True keeps the column out of the File Zone and the target. Changing it reloads the table.
    pub exclude: Option<bool>,
    /// Replaces each value with the hash of its text form, in lower-case hex. {} is SHA-256. Changing it reloads the
    /// table.
    pub hash: Option<Hash>,
    /// Calculates a new column in the target's SQL, over the other columns' names in the target.
    #[schemars(length(min = 1))]
    pub expression: Option<String>,
    /// Calculates a column in the source's SQL, over the source's columns. It replaces a column of the same name.
    #[schemars(length(min = 1))]
    pub source_expression: Option<String>,
    /// True passes over tables that have no such column. Otherwise they fail, so that a rename cannot leak it.
    pub optional: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Hash {
    /// The Secret key that holds the key for HMAC-SHA-256. Without one, a value that can be guessed can be found.
    pub key_from: Option<SecretKey>,
}

impl Shaping {
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().flatten().filter_map(|column| Some(column.hash.as_ref()?.key_from.as_ref()?.name.as_str()))
    }
}

impl River {
    /// The Secrets that the River itself names, and not its Target.
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        let keys = self.spec.tables.iter().flat_map(|table| table.shaping.secret_names());
        self.spec.source.postgres.connection.secret_names().chain(keys)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_worker_gets_the_secret_of_each_hash_key() {
        let key = |name| json!({"name": name, "key": "key"});
        let columns = json!([{"name": "a", "hash": {}}, {"name": "b", "hash": {"keyFrom": key("pepper")}}]);
        let spec = json!({
            "source": {"postgres": {"urlFrom": key("database")}},
            "target": {"name": "copy"},
            "tables": [{"name": "public.*", "columns": columns}],
        });
        let river = River::new("shop", serde_json::from_value(spec).unwrap());
        assert_eq!(river.secret_names().collect::<Vec<_>>(), ["database", "pepper"]);
    }
}
