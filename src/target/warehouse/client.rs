//! What a vendor's API must do for the loader.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use uuid::Uuid;

use crate::model::{ColumnKind, Error, Reason, Result, TableName};

pub const PAGE_BYTES: usize = 4 << 20;

/// A row as text.
pub type Cells = Vec<Option<String>>;

/// A column of a table or of a result.
#[derive(Clone, Debug, PartialEq)]
pub struct Heading {
    pub name: String,
    pub kind: ColumnKind,
}

pub struct Answer {
    pub columns: Vec<Heading>,
    /// A page may be empty.
    pub pages: BoxStream<'static, Result<Vec<Cells>>>,
}

/// A table that rows are bulk-loaded into.
pub struct Stage {
    pub name: TableName,
    pub columns: Vec<Heading>,
}

/// An error is `Unreachable` where a statement may or may not have taken effect, and may even still run. With any
/// other reason it has failed: `ServerBusy` for now, and `TableNotFound` for want of a table or a schema.
#[async_trait]
pub trait Client: Send + Sync {
    /// `id` is new for each call. Where the vendor takes it, a request whose answer was lost is sent again.
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()>;

    /// Cells are in any form that [`super::cells::normal`] reads.
    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer>;

    /// All or nothing, if the dialect has transactions.
    async fn transaction(&self, statements: &[String]) -> Result<()> {
        for statement in statements {
            self.execute(statement, Uuid::new_v4()).await?;
        }
        Ok(())
    }

    /// Returns once the statement that another worker may have sent under this id no longer runs.
    async fn settle(&self, _sql: &str, _id: Uuid) -> Result<()> {
        Ok(())
    }

    /// Fails if a setting of the warehouse would make loading unsound.
    async fn check(self: Arc<Self>) -> Result<()> {
        Ok(())
    }

    /// Hands over rows, as a file of this name where the vendor reads files.
    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()>;

    /// Makes the rows of the files whose names start with `prefix` readable in the stage.
    async fn load(&self, _stage: &Stage, _prefix: &str) -> Result<()> {
        Ok(())
    }

    /// Removes the files that were sent to a stage, if there are any.
    async fn discard(&self, _stage: &TableName) -> Result<()> {
        Ok(())
    }
}

impl Heading {
    pub fn new(name: impl Into<String>, kind: ColumnKind) -> Self {
        Self { name: name.into(), kind }
    }
}

impl Answer {
    /// `fetch` gives the page at a token, and the next token.
    pub fn paged<T, F>(
        columns: Vec<Heading>,
        first: (Vec<Cells>, Option<T>),
        fetch: impl Fn(T) -> F + Send + 'static,
    ) -> Self
    where
        T: Send + 'static,
        F: Future<Output = Result<(Vec<Cells>, Option<T>)>> + Send + 'static,
    {
        let rest = stream::try_unfold(first.1, move |token| {
            let page = token.map(&fetch);
            async move {
                match page {
                    Some(page) => page.await.map(Some),
                    None => Ok(None),
                }
            }
        });
        Self { columns, pages: stream::iter([Ok(first.0)]).chain(rest).boxed() }
    }

    pub async fn rows(self) -> Result<Vec<Cells>> {
        self.pages.try_concat().await
    }
}

pub fn weight(row: &[Option<String>]) -> usize {
    size_of_val(row) + row.iter().flatten().map(String::len).sum::<usize>()
}

/// Pages for rows that come one by one. They are cut by size, since a row may be of any width.
pub fn into_pages<'a>(rows: impl Stream<Item = Result<Cells>> + Send + 'a) -> BoxStream<'a, Result<Vec<Cells>>> {
    let pages = stream::try_unfold(rows.boxed().fuse(), |mut rows| async move {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(row) = rows.try_next().await?
        {
            bytes += weight(&row);
            page.push(row);
        }
        Ok((!page.is_empty()).then_some((page, rows)))
    });
    pages.boxed()
}

/// A statement's failure, sorted by the words that each vendor uses for it.
pub fn refusal(vendor: &str, message: &str) -> Error {
    const BUSY: &[&str] = &[
        "concurrent",
        "serializable isolation",
        "deadlock",
        "commit_error",
        "write conflict",
        "transaction conflict",
        "temporarily_unavailable",
        "resource_exhausted",
        "too_many_simultaneous",
        "number of waiters",
    ];
    const DENIED: &[&str] = &[
        "permission denied",
        "permission_denied",
        "permission was denied",
        "access denied",
        "accessdenied",
        "access_denied",
        "insufficient privileges",
        "insufficient_permissions",
        "not enough privileges",
    ];
    const MISSING: &[&str] = &[
        "not found: table",
        "not found: dataset",
        "table_not_found",
        "table_or_view_not_found",
        "schema_not_found",
        "unknown_table",
        "unknown_database",
        "invalid object name",
    ];
    let lower = message.to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| lower.contains(word));
    let reason = match () {
        () if says(DENIED) => Reason::PermissionDenied,
        () if says(MISSING) => Reason::TableNotFound,
        () if says(&["does not exist"]) && !says(&["function ", "operator ", "column ", "type "]) => {
            Reason::TableNotFound
        }
        () if says(BUSY) => Reason::ServerBusy,
        () => Reason::StatementFailed,
    };
    refused(vendor, reason, message)
}

pub fn refused(vendor: &str, reason: Reason, message: &str) -> Error {
    let remedy = match reason {
        Reason::ServerBusy | Reason::Unreachable => "Tailrace tries again.",
        Reason::AuthenticationFailed => "Correct the Target's login, or its Secret.",
        Reason::PermissionDenied => "Give the Target's user the grants on this connector's page of the manual.",
        Reason::TableNotFound => "Check that it exists, and that the Target's user may use it.",
        _ => "Correct what the message names.",
    };
    let message: String = message.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(600).collect();
    Error::new(reason, format!("{vendor} answered: {message}"), remedy)
}

pub fn garbled(vendor: &str, what: &str) -> Error {
    let remedy = "Check that the Target's address is the warehouse's own, and not that of something in between.";
    Error::new(Reason::ProtocolViolation, format!("An answer of {vendor} lacks {what}"), remedy)
}
