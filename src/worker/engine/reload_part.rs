//! The action `restartHistoricalLoad` with a `where`.

use std::sync::Arc;

use super::{
    Engine,
    actions::{ActionOutcome, AffectedTables, count_tables},
    catch_up::check_can_load,
};
use crate::{
    capture::Capture,
    model::{Error, ErrorClass, Reason, Result, Table, TableName, TablePattern, count_with_noun},
    verify::{ReloadedPart, Verifier},
};

const RESYNC_INSTEAD: &str = "Leave out where, to resync the whole table.";

impl Engine {
    pub(super) async fn reload_part(
        &self,
        capture: &Capture,
        patterns: &[TablePattern],
        affected: &AffectedTables,
        condition: &str,
    ) -> Result<ActionOutcome> {
        let plan = capture.plan();
        if plan.target.connector.only_appends() {
            let cause = "A files target cannot look up or remove the rows that it has published, so it cannot reload \
                         a part of a table";
            return Err(Error::new(Reason::InvalidSpec, cause, RESYNC_INSTEAD));
        }
        check_can_load(&plan)?;
        let names: Vec<_> = affected.iter().map(|(name, _)| name.clone()).collect();
        let reloadable = || names.iter().map(|name| reloadable_table(capture, name)).collect::<Result<Vec<_>>>();
        let verifier = Verifier { capture, loader: &self.loader_control };
        let _no_full_loads = self.state.commands.pause_full_loads();
        verifier.check_condition(&reloadable()?, condition).await?;
        self.bring_up_to_date(capture, patterns).await?;
        // A table may have failed to load meanwhile.
        reloadable()?;

        let parts = self.unless_river_fails(verifier.reload_part(&names, condition)).await?;
        let message = format!("Reloaded the matching rows of {}.", count_tables(parts.len()));
        Ok(ActionOutcome::success(message, parts.iter().map(|(name, part)| describe(name, part)).collect()))
    }
}

/// Returns the table, or the reason why no part of it can be reloaded.
fn reloadable_table(capture: &Capture, name: &TableName) -> Result<Arc<Table>> {
    let refuse = |problem: &str, remedy: &str| {
        Err(Error::new(Reason::InvalidSpec, format!("Cannot reload a part of {name}, because {problem}"), remedy))
    };
    let error = capture.state.status.read().table_error(name).cloned();
    if let Some(error) = error.filter(|error| error.class() == ErrorClass::NeedsFix) {
        return refuse(&format!("it has failed: {}", error.cause), &error.remedy);
    }
    let zone = capture.zone.state();
    let Some(current) = zone.tables.get(name).filter(|it| it.tracked.is_active() && !it.tracked.options.load_once)
    else {
        return refuse("it is skipped", "Leave out where, to load the whole table once.");
    };
    let table = current.table();
    if current.is_paused() {
        return refuse("its historical load is paused", "Resume or skip the historical load first.");
    }
    if table.extract.is_incremental() && (table.key.is_empty() || table.is_append_only()) {
        return refuse("its polls only append rows, and the next one would append the new rows again", RESYNC_INSTEAD);
    }
    Ok(table.clone())
}

fn describe(table: &TableName, &ReloadedPart { matching, written, removed, kept }: &ReloadedPart) -> String {
    let matching = count_with_noun(matching, "matching row");
    let line = format!("{table}: {matching} in the source, {written} written, {removed} removed");
    if kept == 0 { line } else { format!("{line}, {kept} kept that the source lacks, as the River's settings ask") }
}
