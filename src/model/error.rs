//! One error type: a fixed reason for machines, and a cause and a remedy for people.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Likely to pass by itself.
    Retry,
    /// Lasts until someone acts. The worker still tries again, so that it notices the mend.
    NeedsPerson,
}

macro_rules! reasons {
    ($($name:ident: $class:ident,)*) => {
        /// Names an error in conditions and events. `docs/errors.md` explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Reason { $($name,)* }

        impl Reason {
            #[cfg(test)]
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            pub fn class(self) -> Class {
                match self { $(Self::$name => Class::$class,)* }
            }
        }
    };
}

reasons! {
    InvalidSpec: NeedsPerson,

    Unreachable: Retry,
    AuthenticationFailed: NeedsPerson,
    TlsFailed: NeedsPerson,
    PermissionDenied: NeedsPerson,
    PoolerInPath: NeedsPerson,
    ProtocolViolation: Retry,
    ServerBusy: Retry,
    StatementFailed: NeedsPerson,

    UnsupportedSource: NeedsPerson,
    WalLevelNotLogical: NeedsPerson,
    NoReplicationRight: NeedsPerson,
    NoFreeSlot: NeedsPerson,
    SlotActive: Retry,
    SlotBlocked: Retry,
    SlotLost: NeedsPerson,
    PublicationUnusable: NeedsPerson,
    WalBudgetExceeded: NeedsPerson,

    TableNotFound: NeedsPerson,
    NoReplicaIdentity: NeedsPerson,
    KeyNotCovered: NeedsPerson,
    RowSecurity: NeedsPerson,
    ChildNotIncluded: NeedsPerson,
    UnmatchedEntry: NeedsPerson,
    InvalidRule: NeedsPerson,
    InvalidValue: NeedsPerson,
    LimitExceeded: NeedsPerson,
    SchemaChanged: NeedsPerson,
    TableChanged: Retry,
    CostlyExtract: NeedsPerson,

    TableExists: NeedsPerson,
    TargetConflict: NeedsPerson,
    HistoryAtRisk: NeedsPerson,
    ForeignKeyEnforced: NeedsPerson,
    TargetDiverged: Retry,
    PositionMoved: Retry,

    StepFailed: NeedsPerson,

    ZoneUnavailable: Retry,
    ZoneRefused: NeedsPerson,
    ZoneFull: Retry,
    ZoneDamaged: NeedsPerson,
    ZoneNotMoved: NeedsPerson,
    NewerFormat: NeedsPerson,
    Fenced: NeedsPerson,
    WorkerRunning: NeedsPerson,
    OutOfReach: NeedsPerson,
    Halted: NeedsPerson,
    ActionFailed: NeedsPerson,

    Internal: Retry,
}

impl Reason {
    /// These stop nothing, and do not fail `check`.
    pub const WARNINGS: [Self; 4] =
        [Self::CostlyExtract, Self::UnmatchedEntry, Self::ForeignKeyEnforced, Self::ZoneNotMoved];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub reason: Reason,
    /// What happened, and to which object.
    pub cause: String,
    /// What to do about it.
    pub remedy: String,
}

impl Error {
    pub fn new(reason: Reason, cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { reason, cause: cause.into(), remedy: remedy.into() }
    }

    /// Something that only a defect in Tailrace can cause.
    pub fn internal(cause: impl fmt::Display) -> Self {
        Self::new(Reason::Internal, cause.to_string(), "This is a defect in Tailrace: please report it.")
    }

    pub fn class(&self) -> Class {
        self.reason.class()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}. {}", self.cause.trim_end_matches('.'), self.remedy)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_a_row_for_every_reason() {
        let manual = include_str!("../../docs/errors.md");
        for reason in Reason::ALL {
            let passes = if reason.class() == Class::Retry { "yes" } else { "no" };
            let row = format!("\n| `{}` | {passes} | ", reason.as_str());
            assert!(manual.contains(&row), "docs/errors.md lacks the row{row}");
        }
    }
}
