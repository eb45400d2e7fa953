//! Taking away what a River made on its source.

use super::{publication::Publication, slot};
use crate::{
    model::{Error, Plan, Result},
    postgres::{Explain, Server, Side, ident, literal},
    zone::Zone,
};

/// Drops the slot and the publication, unless someone else made them. An error says what may be left.
pub async fn remove(plan: &Plan, zone: Option<&Zone>) -> Result<()> {
    let recorded = zone.and_then(|zone| zone.state().origin.clone()).filter(|origin| origin.owns_slot);
    let slot = recorded.map(|origin| origin.slot).or_else(|| plan.source.slot.is_none().then(|| slot::name(plan)));
    drop_both(plan, zone, slot.as_deref()).await.map_err(|error| {
        let drop_slot =
            slot.map(|slot| format!("SELECT pg_drop_replication_slot({}); ", literal(&slot))).unwrap_or_default();
        let publication = ident(&super::publication::name(plan));
        let by_hand =
            format!("To clear the source by hand, run there: {drop_slot}DROP PUBLICATION IF EXISTS {publication};");
        Error { remedy: format!("{} {by_hand}", error.remedy), ..error }
    })
}

async fn drop_both(plan: &Plan, zone: Option<&Zone>, slot: Option<&str>) -> Result<()> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    if let Some(zone) = zone {
        slot::end_predecessors(&session, zone).await?;
    }
    // A slot of that name in another database is not this River's.
    if let Some(slot) = slot
        && slot::Slot::read(&session, slot).await?.is_some_and(|slot| slot.suitable)
    {
        slot::remove(&session, slot, zone).await?;
    }
    let publication = Publication::read(&session, plan).await.doing(Side::Source, "read the publication")?;
    if let Some(publication) = publication.filter(|publication| publication.ours) {
        let dropped = session.batch_execute(&format!("DROP PUBLICATION {}", ident(&publication.name))).await;
        dropped.doing(Side::Source, "drop the publication")?;
    }
    Ok(())
}
