//! Whether a table can be followed, and if so with which columns and key. No I/O.

use super::{Catalog, Class, RawAttribute};
use crate::{
    model::{
        Attribute, Column, ColumnKind, Error, Fingerprint, Leaf, LoadingMode, PARTITION_COLUMN, Reason, Result,
        metadata,
    },
    postgres::ident,
    source::{TableSettings, discovery::DiscoveredTable, postgres::publication::Publication},
};

impl Catalog {
    pub fn describe(
        &self,
        root: &Class,
        settings: &TableSettings,
        publication: &Publication,
        role: &str,
    ) -> Result<DiscoveredTable> {
        let (streamed, extract) = (settings.is_streamed(), self.extract(root, settings)?);
        let arrives = |attribute: &&RawAttribute| match attribute.generated as u8 {
            0 => true,
            generated => !streamed || generated == b's' && publication.generated_columns,
        };
        let (attributes, left_out): (Vec<_>, Vec<_>) = self.attributes(root).iter().partition(arrives);
        let left_out: Vec<String> = left_out.into_iter().map(|attribute| attribute.name.clone()).collect();
        let leaves = self.leaves(root.oid);
        if attributes.is_empty() {
            return Err(no_columns(root));
        }
        check_readable(root, role)?;
        leaves.iter().try_for_each(|leaf| check_readable(leaf, role))?;

        let is_carried = |key: &Vec<&str>| key.iter().all(|name| !left_out.iter().any(|other| other == name));
        let counters = || {
            let exists = |name: &&str| attributes.iter().any(|attribute| attribute.name == *name);
            settings.extract.incrementing_columns.iter().map(String::as_str).filter(exists).collect()
        };
        let key = match &settings.key {
            Some(key) => key.iter().map(String::as_str).collect(),
            None => self.default_key(root, &leaves, streamed).filter(is_carried).unwrap_or_else(counters),
        };
        let id_of =
            |name: &str| attributes.iter().find(|attribute| attribute.name == name).map(|attribute| attribute.id);
        let mut key_ids: Vec<_> =
            key.iter().map(|name| id_of(name).ok_or_else(|| unknown_key(root, name))).collect::<Result<_>>()?;
        let mut columns: Vec<_> = attributes.iter().map(|attribute| self.column(attribute, &leaves)).collect();
        // A history takes every change as it comes, so there rows may share a key.
        let may_repeat = settings.loading.mode == LoadingMode::AppendOnly && settings.key.is_some();
        let is_unique = self.is_unique_in_each(&leaves, &key) && self.decides_partition(root, &key);
        if streamed {
            leaves.iter().try_for_each(|leaf| self.check_streamable(leaf, &key, &left_out, may_repeat))?;
            if !key.is_empty() && !may_repeat && !self.decides_partition(root, &key) {
                columns.push(partition_column(root, publication)?);
                key_ids.push(PARTITION_COLUMN);
            }
        }

        let member = |leaf: &&Class| {
            let lineage: Vec<&Class> = self.lineage(leaf).collect();
            Ok(Leaf {
                oid: leaf.oid,
                name: leaf.name.clone(),
                filenode: leaf.filenode,
                attachments: lineage
                    .iter()
                    .take_while(|class| class.oid != root.oid)
                    .map(|class| class.attachment)
                    .collect(),
                publication: if streamed { publication.membership(&lineage)? } else { None },
                primary_key: self.unseen_key(leaf),
                key_index: self.key_index(leaf, &key).filter(|_| streamed && settings.key.is_some() && !may_repeat),
                schema_membership: publication.schema_membership(&lineage).filter(|_| streamed),
                toast: (streamed && publication.allows_unlogged(leaf)).then_some(leaf.toast),
                layout: self.attributes(leaf).iter().filter_map(|attribute| id_of(&attribute.name)).collect(),
            })
        };
        let described = DiscoveredTable {
            source_id: root.oid,
            empty_partitions: Default::default(),
            columns,
            key: key_ids,
            fingerprint: Fingerprint {
                attributes: attributes.iter().map(|attribute| self.attribute(attribute)).collect(),
                last_attribute: root.last_attribute,
                rule_version: root.rule_version,
                key_is_unproven: !streamed && !key.is_empty() && !is_unique,
                leaves: leaves
                    .iter()
                    .filter(|_| extract.definition_digest.is_none())
                    .map(member)
                    .collect::<Result<_>>()?,
            },
            streams_truncates: if streamed {
                publication.truncates && !(root.partitioned && publication.via_root)
            } else {
                !extract.is_incremental()
            },
            left_out,
            shaping: Default::default(),
            advice: self.unindexed(root, &extract),
            extract,
        };
        self.check_pollable(root, &described, settings)?;
        Ok(described)
    }

    fn column(&self, attribute: &RawAttribute, leaves: &[&Class]) -> Column {
        let (kind, postgres_type) = self.types.carry((attribute.type_oid, attribute.type_modifier));
        // A partitioned table has no rows of its own, so only its leaves know this.
        let mut in_leaves = leaves.iter().flat_map(|leaf| self.attributes(leaf));
        let missing = in_leaves.find_map(|own| own.missing.as_ref().filter(|_| own.name == attribute.name)).cloned();
        Column {
            id: attribute.id,
            name: attribute.name.clone(),
            target: String::new(),
            kind,
            canonical_type: postgres_type,
            value_in_older_rows: missing,
            dropped: None,
        }
    }

    fn attribute(&self, attribute: &RawAttribute) -> Attribute {
        let RawAttribute { id, type_oid, type_modifier, version, .. } = *attribute;
        let forms = self.types.forms(type_oid).into_iter().collect();
        let (labels, label_place) = (self.types.labels(type_oid), self.types.label_place((type_oid, type_modifier)));
        Attribute {
            id,
            name: attribute.name.clone(),
            type_oid,
            type_modifier,
            version,
            type_layouts: forms,
            labels,
            label_location: label_place,
        }
    }
}

fn check_readable(class: &Class, role: &str) -> Result<()> {
    let (name, role) = (&class.name, ident(role));
    if !class.readable {
        let grants =
            format!("Run: GRANT USAGE ON SCHEMA {} TO {role}; GRANT SELECT ON {name} TO {role};", ident(&name.schema));
        return Err(Error::new(Reason::PermissionDenied, format!("The role {role} may not read {name}"), grants));
    }
    if class.row_security {
        let cause = format!("Row-level security on {name} would hide rows from the snapshot");
        return Err(Error::new(Reason::RowSecurity, cause, format!("Run: ALTER ROLE {role} BYPASSRLS;")));
    }
    Ok(())
}

fn unknown_key(root: &Class, column: &str) -> Error {
    let cause = format!("The key of {} names {column}, which is not a column that the stream carries", root.name);
    Error::new(Reason::KeyNotCovered, cause, "Correct key in the River's tables.")
}

/// Completes a key that is unique only within each partition.
fn partition_column(root: &Class, publication: &Publication) -> Result<Column> {
    if publication.via_root {
        return Err(Error::new(
            Reason::PublicationUnusable,
            format!(
                "The key of {} is unique only within each partition, and the publication {} does not say which partition a row is in",
                root.name,
                ident(&publication.name)
            ),
            "Use a publication without publish_via_partition_root, or give the table a key that has its partition columns.",
        ));
    }
    let (target, postgres_type) = (metadata::PARTITION.into(), "bigint".into());
    Ok(Column {
        target,
        kind: ColumnKind::Int64,
        canonical_type: postgres_type,
        ..Column::text(PARTITION_COLUMN, metadata::PARTITION)
    })
}

fn no_columns(root: &Class) -> Error {
    let cause = format!("{} has no column that can be copied", root.name);
    Error::new(Reason::UnsupportedSource, cause, "Add a column, or skip the table.")
}
