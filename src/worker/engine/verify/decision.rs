//! Decides what to do with one table after a comparison that did not find it equal. No I/O.
//!
//! Repairs escalate: first by key, then by a resync, and each is tried once. A repair must never delete rows that the
//! spec keeps in the target, and none starts in the last round, since no comparison would follow to confirm it.

use std::collections::BTreeSet;

use crate::{
    model::{Reason, Result},
    verify::{Comparison, Key, Repaired},
};

/// A repair that has been tried on a table.
#[derive(Clone, Copy, PartialEq)]
pub enum Repair {
    ByKey(Repaired),
    Resync,
}

/// What the decision depends on, apart from the comparison itself.
#[derive(Clone, Copy)]
pub struct Situation {
    pub is_repair_requested: bool,
    pub is_last_round: bool,
    /// A polled table may have changed since its poll, so a difference counts only after several comparisons.
    pub is_unconfirmed: bool,
    pub last_repair: Option<Repair>,
    /// Whether single rows of the table can be replaced by their key.
    pub supports_repair_by_key: bool,
    /// Whether a resync leaves alone the rows that only the target has.
    pub resync_preserves_kept_rows: bool,
}

#[derive(Debug, PartialEq)]
pub enum Decision<'a> {
    /// Report the difference or the error as the table's outcome.
    Settle,
    CompareAgain,
    /// Read these rows from the source again. If that fails, resync only if `may_resync`.
    RepairByKey {
        keys: &'a BTreeSet<Key>,
        may_resync: bool,
    },
    Resync,
    /// Only a resync can repair the table, and it would delete this many rows that the spec keeps.
    Refuse {
        kept_rows: u64,
    },
}

pub fn decide(comparison: &Result<Comparison>, situation: Situation) -> Decision<'_> {
    let is_inconclusive = match comparison {
        Ok(_) => situation.is_unconfirmed,
        Err(error) => matches!(error.reason, Reason::TableChanged | Reason::ServerBusy),
    };
    if is_inconclusive && !situation.is_last_round {
        return Decision::CompareAgain;
    }
    if !situation.is_repair_requested {
        return Decision::Settle;
    }
    let mut repair = Decision::Resync;
    if let Ok(comparison) = comparison {
        let may_resync = comparison.kept == 0 || situation.resync_preserves_kept_rows;
        if comparison.complete && situation.supports_repair_by_key && situation.last_repair.is_none() {
            repair = Decision::RepairByKey { keys: &comparison.keys, may_resync };
        } else if !may_resync {
            return Decision::Refuse { kept_rows: comparison.kept };
        }
    }
    if situation.is_last_round || situation.last_repair == Some(Repair::Resync) { Decision::Settle } else { repair }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Error;

    const REPAIRING: Situation = Situation {
        is_repair_requested: true,
        is_last_round: false,
        is_unconfirmed: false,
        last_repair: None,
        supports_repair_by_key: true,
        resync_preserves_kept_rows: false,
    };

    fn keys() -> BTreeSet<Key> {
        [vec![Some("7".to_owned())]].into()
    }

    fn difference(kept: u64) -> Comparison {
        Comparison { rows: 10, differs: true, keys: keys(), complete: true, kept }
    }

    fn after(repair: Repair) -> Situation {
        Situation { last_repair: Some(repair), ..REPAIRING }
    }

    #[test]
    fn repairs_by_key_then_resyncs_then_settles() {
        let comparison = Ok(difference(0));
        assert_eq!(decide(&comparison, REPAIRING), Decision::RepairByKey { keys: &keys(), may_resync: true });
        assert_eq!(decide(&comparison, after(Repair::ByKey(Repaired::default()))), Decision::Resync);
        assert_eq!(decide(&comparison, after(Repair::Resync)), Decision::Settle);
    }

    #[test]
    fn resyncs_when_the_rows_that_differ_cannot_be_replaced_by_key() {
        assert_eq!(decide(&Ok(Comparison { complete: false, ..difference(0) }), REPAIRING), Decision::Resync);
        let keyless = Situation { supports_repair_by_key: false, ..REPAIRING };
        assert_eq!(decide(&Ok(difference(0)), keyless), Decision::Resync);
    }

    #[test]
    fn repairs_nothing_unasked_or_in_the_last_round() {
        let comparison = Ok(difference(0));
        assert_eq!(decide(&comparison, Situation { is_repair_requested: false, ..REPAIRING }), Decision::Settle);
        assert_eq!(decide(&comparison, Situation { is_last_round: true, ..REPAIRING }), Decision::Settle);
    }

    #[test]
    fn refuses_a_resync_that_would_delete_kept_rows() {
        let comparison = Ok(difference(3));
        assert_eq!(decide(&comparison, REPAIRING), Decision::RepairByKey { keys: &keys(), may_resync: false });
        let escalated = after(Repair::ByKey(Repaired::default()));
        assert_eq!(decide(&comparison, escalated), Decision::Refuse { kept_rows: 3 });
        assert_eq!(decide(&comparison, Situation { resync_preserves_kept_rows: true, ..escalated }), Decision::Resync);
    }

    #[test]
    fn compares_again_while_the_result_is_inconclusive_and_rounds_remain() {
        let unconfirmed = Situation { is_unconfirmed: true, ..REPAIRING };
        let busy = Err(Error::new(Reason::ServerBusy, "The table is locked", "Wait."));
        for (comparison, situation) in [(Ok(difference(0)), unconfirmed), (busy, REPAIRING)] {
            assert_eq!(decide(&comparison, situation), Decision::CompareAgain);
            assert_eq!(decide(&comparison, Situation { is_last_round: true, ..situation }), Decision::Settle);
        }
    }
}
