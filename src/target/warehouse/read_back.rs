//! The rows of a table that stand for the source's present ones, for `verify`.

use futures::{StreamExt, TryStreamExt};

use super::{
    Cells, Session,
    cells::normal,
    dialect::list,
    dml::GONE,
    form::{Form, same},
};
use crate::{
    model::{ColumnKind, Op, Result},
    target::{ReadBack, plain::Fill},
};

pub async fn read_back(session: &Session, form: Form) -> Result<ReadBack> {
    let (dialect, mut log) = (&session.dialect, form.installed());
    if let (Some(op), Some(order)) = (form.position(Fill::Op), form.position(Fill::Order)) {
        let truncate = dialect.string(Op::Truncate.as_str());
        let last = session.number(&format!("SELECT max(q.c{order}) FROM ({log}) q WHERE q.c{op} = {truncate}")).await?;
        log = form.filter(&log, &format!("q.c{order} > {last}"));
        log = if form.key.is_empty() { balance(&form, &log) } else { form.latest(&log) };
    }
    let positions: Vec<_> = (0..form.table.columns.len()).chain(form.position(Fill::Order)).collect();
    let kinds: Vec<_> = positions.iter().map(|&at| form.columns[at].kind).collect();
    let values = positions.iter().map(|&at| format!("{} AS v{at}", dialect.exactly(&same(at), form.columns[at].kind)));
    let select = format!("SELECT {} FROM ({log}) q WHERE {}", list(values), form.is_deleted(false));
    let read = move |page: Vec<Cells>| {
        let text = |(cell, &kind): (Option<String>, &ColumnKind)| Some(normal(kind, cell?));
        page.into_iter().map(|row| row.into_iter().zip(&kinds).map(text).collect()).collect()
    };
    Ok(ReadBack { pages: session.query(&select).await?.pages.map_ok(read).boxed(), layout: form.layout })
}

/// In the history of a keyless table, each delete cancels a row.
fn balance(form: &Form, log: &str) -> String {
    let live = form.dialect.literal(ColumnKind::Bool, Some("f"));
    let value = |at| if Some(at) == form.position(Fill::Deleted) { live.clone() } else { same(at) };
    let gone = format!("CASE WHEN {} THEN 1 ELSE q.{GONE} END", form.is_deleted(true));
    form.uncancelled(&form.select(value, &form.number(0), &gone, &format!("FROM ({log}) q")))
}
