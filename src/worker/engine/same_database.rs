//! Refuses a River that would write to the tables it reads. Nothing is loaded until that is ruled out.

use crate::{
    model::{Error, Plan, Reason, Result},
    postgres::{Server, Session, Side, SqlContext},
    source::postgres::identify,
    zone::Zone,
};

/// Whether the River may load into a schema that it reads, should its two ends be one database.
pub fn schemas_overlap(plan: &Plan) -> bool {
    let schemas = plan.tables.iter().filter_map(|rule| rule.target_schema.as_ref()).chain(&plan.target.schema);
    let is_read =
        |schema: &String| plan.tables.iter().any(|rule| rule.skip != Some(true) && rule.pattern.matches_schema(schema));
    let every_rule_has_one = plan.tables.iter().all(|rule| rule.target_schema.is_some() || rule.skip == Some(true));
    schemas.into_iter().any(is_read) || plan.target.schema.is_none() && !every_rule_has_one
}

pub async fn check_apart(plan: &Plan, zone: Option<&Zone>) -> Result<()> {
    let Some(target) = plan.target.connector.postgres().filter(|_| schemas_overlap(plan)) else { return Ok(()) };
    let source = Server::new(&plan.source.connection, Side::Source)?;
    let target = Server::new(target, Side::Target)?.connect("tailrace").await?;
    // A pooler in front of the target may know the database by another name, so the server is asked.
    if describe(&target, Side::Target).await?.0 != source.database() {
        return Ok(());
    }
    let source = match source.connect("tailrace").await {
        Ok(source) => source,
        Err(_) if was_read_elsewhere(zone, &target).await? => return Ok(()),
        Err(error) => {
            let remedy = format!("{} Loading waits, since the target may be that same database.", error.remedy);
            return Err(Error { remedy, ..error });
        }
    };
    // Both are connected by now, so no restart of the server can lie between the two answers.
    if describe(&source, Side::Source).await? != describe(&target, Side::Target).await? {
        return Ok(());
    }
    Err(Error::new(
        Reason::InvalidSpec,
        "The source and the target are one database, and the River would load into a schema that it reads",
        "Set target.schema to a schema that no entry of tables matches.",
    ))
}

/// The database's name, and when its server started, which tells a copy of a server from the server itself.
async fn describe(session: &Session, side: Side) -> Result<(String, String)> {
    let row = session.query_typed_one("SELECT current_database()::text, pg_postmaster_start_time()::text", &[]).await;
    row.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?))).context(side, "identify the database")
}

/// Whether all that the zone holds comes from another database than the target. Loading then outlasts the source.
async fn was_read_elsewhere(zone: Option<&Zone>, target: &Session) -> Result<bool> {
    let Some((zone, target)) = zone.zip(identify(target, Side::Target).await?) else { return Ok(false) };
    let state = zone.state();
    let of_slot = state.origin.as_ref().map(|origin| origin.database_identity());
    let mut sources = state.tables.values().map(|log| log.table().source_database.as_ref().or(of_slot.as_ref()));
    Ok(!state.tables.is_empty() && sources.all(|source| source.is_some_and(|source| *source != target)))
}
