//! Positions in the source's log.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A place in the source's log. Later commits have higher positions. Only the source knows what else the number means.
///
/// It is stored and parsed in the notation of a PostgreSQL LSN, whatever the source is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Position(pub u64);

impl Position {
    /// The position before every commit.
    pub const START: Self = Self(0);
    /// The position after every commit.
    pub const MAX: Self = Self(u64::MAX);

    pub fn bytes_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let position = match text.split_once('/') {
            Some((high, low)) => half(high).zip(half(low)).map(|(high, low)| high << 32 | low),
            // A plain decimal number, as in the `__lsn` column.
            None => text.parse().ok(),
        };
        position.map(Self).ok_or_else(|| format!("{text:?} is not a WAL position. Write it as 0/16B3748 or 23803720"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_prints_as_postgres_does() {
        assert_eq!("0/16B3748".parse(), Ok(Position(23_803_720)));
        assert_eq!(Position(0x1_0000_000A).to_string(), "1/A");
        assert_eq!("23803720".parse(), Ok(Position(23_803_720)));
        assert!("16B3748".parse::<Position>().is_err());
    }
}
