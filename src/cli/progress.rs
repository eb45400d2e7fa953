//! The terminal display of `tailrace run`: a line for the River, and a bar for each table that is being snapshotted.

use std::{collections::BTreeMap, sync::LazyLock};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tokio::sync::watch;

use super::status::headline;
use crate::{api::RiverStatus, model::TableState};

const MAX_BARS: usize = 12;

pub static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Draws until the worker ends, and leaves the River's last line on the screen.
pub async fn show(river: String, mut statuses: watch::Receiver<RiverStatus>) {
    let line = add("{wide_msg}");
    let mut bars = BTreeMap::<String, ProgressBar>::new();
    while statuses.changed().await.is_ok() {
        let status = statuses.borrow_and_update().clone();
        line.set_message(headline(&river, &status));
        let copying = status.tables.iter().filter(|table| table.state == TableState::Snapshotting).take(MAX_BARS);
        // Bars that are not reused below are dropped, which clears them from the screen.
        let mut earlier = std::mem::take(&mut bars);
        for table in copying {
            let bar = earlier.remove(&table.name).unwrap_or_else(|| {
                add("  {msg:32!} {bar:24} {percent:>3}%  {human_pos} rows, {eta} left").with_message(table.name.clone())
            });
            let rows = table.snapshot.unwrap_or_default();
            bar.set_length(rows.rows_estimated.unsigned_abs().max(1));
            bar.set_position(rows.rows_copied.unsigned_abs());
            bars.insert(table.name.clone(), bar);
        }
    }
    drop(bars);
    line.finish();
}

fn add(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    SCREEN.add(ProgressBar::no_length().with_style(style))
}
