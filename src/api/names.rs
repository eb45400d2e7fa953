//! Patterns that validate what users type, and the IDs derived from names.

use ring::digest::{SHA256, digest};

pub const OBJECT_NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
pub const DURATION: &str = r"^([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h|d))+$";
pub const TABLE_PATTERN: &str = r#"^([^."]|"[^"]+")+(\.([^."]|"[^"]+")+)?$"#;
pub const SIZE: &str = r"^[0-9]{1,18}(\.[0-9]{1,3})?(Ki|Mi|Gi|Ti|k|M|G|T)?$";

const MAX_ID_LENGTH: usize = 48;

/// Ten hex digits. The result must never change between releases, because slot and volume names contain it.
pub fn short_hash(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref()[..5].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Different Rivers get different IDs, even after `-` is replaced with `_` in a slot name.
pub fn default_id(namespace: &str, name: &str) -> String {
    let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric());
    if plain(namespace) && plain(name) && namespace.len() + name.len() < MAX_ID_LENGTH {
        return format!("{namespace}-{name}");
    }
    // This form has at least two dashes, so it never collides with the one above.
    let name_hint = name.replace('.', "-");
    format!("{namespace:.14}-{name_hint:.22}-{}", short_hash(&format!("{namespace}/{name}")))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn default_ids_never_change() {
        assert_eq!(default_id("default", "shop"), "default-shop");
        assert_eq!(default_id("team-a", "shop.eu"), "team-a-shop-eu-c8b3cb52f9");
    }

    #[test]
    fn rivers_that_read_alike_get_different_slots() {
        let long = "x".repeat(252);
        let rivers = [
            ("a-b", "c"),
            ("a", "b-c"),
            ("a", "b.c"),
            ("ab", "c"),
            (&long[..63], &format!("{long}1")),
            (&long[..63], &format!("{long}2")),
        ];
        let slots: BTreeSet<_> = rivers.iter().map(|(space, name)| default_id(space, name).replace('-', "_")).collect();
        assert_eq!(slots.len(), rivers.len());
        assert!(slots.iter().all(|slot| slot.len() <= MAX_ID_LENGTH && !slot.contains('.')));
    }
}
