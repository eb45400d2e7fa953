//! Chooses the scale of a decimal from the digits that its values need.

use serde::{Deserialize, Serialize};

use super::{ColumnKind, Digits, MAX_PRECISION};

/// The largest scale that every target supports.
const MAX_SCALE: u8 = 37;
/// A chosen scale leaves at least this many unused digits on each side of the point, if it can.
const SPARE_DIGITS: u8 = 3;

/// A decimal of 38 digits whose scale follows the data.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FittedDecimal {
    pub scale: u8,
    /// No value in the column has more digits than this. So any scale that fits these changes no value.
    pub used: Digits,
}

impl FittedDecimal {
    /// Chooses a scale for values with these digits. `None` if they do not fit one decimal.
    pub fn choose(used: Digits, usual_scale: u8) -> Option<Self> {
        let spare = MAX_PRECISION.checked_sub(used.whole.saturating_add(used.fraction))?;
        let with_room = Digits { whole: used.whole + SPARE_DIGITS, fraction: used.fraction + SPARE_DIGITS };
        let roomy = [usual_scale, 9, 18, 24].into_iter().find(|&scale| Self { scale, used }.holds(with_room));
        let scale = roomy.unwrap_or((used.fraction + spare / 2).min(MAX_SCALE));
        Some(Self { scale, used }).filter(|chosen| chosen.holds(used))
    }

    pub fn holds(self, digits: Digits) -> bool {
        digits.fraction <= self.scale && digits.whole <= MAX_PRECISION.saturating_sub(self.scale)
    }

    /// Makes room for more values. The scale changes only if it must.
    pub fn including(self, digits: Digits, usual_scale: u8) -> Option<Self> {
        let used = self.used.union(digits);
        if self.holds(used) { Some(Self { used, ..self }) } else { Self::choose(used, usual_scale) }
    }

    pub fn kind(self) -> ColumnKind {
        ColumnKind::Decimal { precision: MAX_PRECISION, scale: self.scale }
    }
}

impl Digits {
    /// Counts the digits that a number in PostgreSQL's text form needs. `None` for NaN and the infinities.
    pub fn of(number: &str) -> Option<Self> {
        let number = number.strip_prefix('-').unwrap_or(number);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let count = |digits: &str| u8::try_from(digits.len()).unwrap_or(u8::MAX);
        whole.starts_with(|first: char| first.is_ascii_digit()).then(|| Self {
            whole: count(whole.trim_start_matches('0')),
            fraction: count(fraction.trim_end_matches('0')),
        })
    }

    pub fn union(self, other: Self) -> Self {
        Self { whole: self.whole.max(other.whole), fraction: self.fraction.max(other.fraction) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scale_for(numbers: &[&str]) -> Option<u8> {
        let used = numbers
            .iter()
            .map(|number| Digits::of(number))
            .try_fold(Digits::default(), |all, one| Some(all.union(one?)));
        FittedDecimal::choose(used?, 9).map(|chosen| chosen.scale)
    }

    #[test]
    fn a_scale_fits_the_data_and_leaves_room() {
        assert_eq!(scale_for(&[]), Some(9));
        assert_eq!(scale_for(&["-1364.52", "0.500000000000000000000000"]), Some(9));
        assert_eq!(scale_for(&["0.12345678"]), Some(18));
        assert_eq!(scale_for(&["0.33333333333333333333", "1000000"]), Some(24));
        assert_eq!(scale_for(&[&"9".repeat(32)]), Some(3));
        assert_eq!(scale_for(&[&"9".repeat(38)]), Some(0));
        for unfit in ["NaN", "-Infinity", &"9".repeat(39), &"9".repeat(300), &format!("0.{}", "1".repeat(38))] {
            assert_eq!(scale_for(&[unfit]), None, "{unfit}");
        }
        assert_eq!(scale_for(&[&"9".repeat(30), "0.123456789"]), None);
    }

    #[test]
    fn a_scale_that_is_widened_still_holds_the_earlier_values() {
        let all = (0..=40).flat_map(|whole| (0..=40).map(move |fraction| Digits { whole, fraction }));
        let earlier = FittedDecimal::choose(Digits { whole: 12, fraction: 4 }, 9).unwrap();
        for digits in all {
            let used = digits.union(earlier.used);
            match earlier.including(digits, 9) {
                Some(later) => assert!(later.holds(used) && (later.scale == 9 || !earlier.holds(used)), "{digits:?}"),
                None => assert!(used.whole + used.fraction > 38, "{digits:?}"),
            }
        }
    }
}
