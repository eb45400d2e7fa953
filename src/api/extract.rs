use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::names::DURATION;
use crate::model::ExtractMode;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Extract {
    /// Log (the default) follows the WAL. The others run queries and need no slot: FullLoad reads every row each time,
    /// DeltaTimestamp goes by timestampColumn, UniqueIncrementing by incrementingColumns, IncrementingTimestamp by
    /// both, and Xmin by the transaction that wrote each row. Only Log and FullLoad see deletes.
    pub mode: Option<ExtractMode>,
    /// A timestamp or date column that every insert and update sets to the present time.
    #[schemars(length(min = 1))]
    pub timestamp_column: Option<String>,
    /// Columns that are never NULL and that together rise with each new row.
    #[schemars(length(min = 1))]
    pub incrementing_columns: Option<Vec<String>>,
    /// How far a row's timestamp may lie before the start of its transaction, such as 500ms (the default) or 5m.
    #[schemars(regex(pattern = DURATION))]
    pub delay: Option<String>,
    /// The time between polls, such as 10s or 1h. The default is 1m.
    #[schemars(regex(pattern = DURATION))]
    pub every: Option<String>,
}
