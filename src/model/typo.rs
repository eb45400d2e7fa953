//! Decides whether a name in the spec is likely to be a typo for a name in the source.

/// An edit to a digit costs more than any typo may, because names such as `events_2029` and `events_2030` differ on
/// purpose.
const COST_OF_A_DIGIT: usize = 9;

/// Whether a pattern is within a few edits of matching `name`. `pieces` are the literal parts between its stars.
pub fn is_near(pieces: &[impl AsRef<str>], name: &str) -> bool {
    let mut pattern = Vec::new();
    for piece in pieces {
        pattern.extend(piece.as_ref().to_lowercase().chars().map(Some));
        pattern.push(None);
    }
    pattern.pop();
    let letters = pattern.iter().flatten().count();
    let has_star = pieces.len() > 1;
    // A short pattern is one edit away from too many names.
    let allowed = match (has_star, letters) {
        (false, ..3) | (true, ..6) => 0,
        (false, 8..) => 2,
        _ => 1,
    };
    // If its underscore could be edited away, a prefix such as `backup_*` would be near many unrelated words.
    let lacks_separator = has_star && pattern.contains(&Some('_')) && !name.contains('_');
    !lacks_separator && edit_distance(&pattern, &name.to_lowercase().chars().collect::<Vec<_>>()) <= allowed
}

/// Counts the characters that must be added, removed, replaced or swapped with a neighbour for the pattern to match.
/// `None` in the pattern is a star.
fn edit_distance(pattern: &[Option<char>], name: &[char]) -> usize {
    let cost = |character: char| if character.is_ascii_digit() { COST_OF_A_DIGIT } else { 1 };
    // `least[p][n]` is the distance between the first `p` items of the pattern and the first `n` of the name.
    let mut least = vec![vec![0; name.len() + 1]; pattern.len() + 1];
    for (at, &character) in name.iter().enumerate() {
        least[0][at + 1] = least[0][at] + cost(character);
    }
    for (row, &wanted) in pattern.iter().enumerate() {
        least[row + 1][0] = least[row][0] + wanted.map_or(0, cost);
        for (at, &found) in name.iter().enumerate() {
            let (without_wanted, without_found) = (least[row][at + 1], least[row + 1][at]);
            let Some(wanted) = wanted else {
                least[row + 1][at + 1] = without_wanted.min(without_found);
                continue;
            };
            let replace = if wanted == found { 0 } else { cost(wanted).max(cost(found)) };
            let mut best =
                (least[row][at] + replace).min(without_wanted + cost(wanted)).min(without_found + cost(found));
            if row > 0 && at > 0 && (pattern[row - 1], name[at - 1]) == (Some(found), wanted) {
                best = best.min(least[row - 1][at - 1] + replace);
            }
            least[row + 1][at + 1] = best;
        }
    }
    least[pattern.len()][name.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_typo_is_near_and_a_different_name_is_not() {
        for (typed, name, near) in [
            ("staf", "staff", true),
            ("snn", "ssn", true),
            ("staff", "Staff", true),
            ("pasword_rests", "password_resets", true),
            ("secrte_*", "secret_keys", true),
            ("id", "ip", false),
            ("staff", "stuffs", false),
            ("events_2029", "events_2028", false),
            ("staff2", "staff", false),
            ("temp_*", "emp_salaries", false),
            ("*_test", "latest", false),
            ("backup_*", "backups", false),
        ] {
            assert_eq!(is_near(&typed.split('*').collect::<Vec<_>>(), name), near, "{typed} and {name}");
        }
    }
}
