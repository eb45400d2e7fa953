//! Maps any PostgreSQL type to the kind in which its values are captured, and to the built-in type that stores them.

use std::collections::{BTreeSet, HashMap};

use tokio_postgres::{Error as SqlError, types::Type};

use crate::{
    model::{ColumnKind, EnumLabel, LabelLocation, USUAL_MONEY_SCALE},
    postgres::{Session, column_kind},
};

/// A type and its modifier, such as the 12 and 2 of `numeric(12,2)`.
pub type Typed = (u32, i32);

struct Definition {
    /// The type is built in, and its text form means the same on another server.
    portable: bool,
    domain_of: Option<Typed>,
    element: Option<u32>,
    comma_separated: bool,
    /// The types that it is made of.
    parts: Vec<u32>,
    /// The enum labels or composite fields that decide how its values are printed.
    layouts: Vec<String>,
    labels: Vec<EnumLabel>,
}

#[derive(Default)]
pub struct Types {
    definitions: HashMap<u32, Definition>,
    names: HashMap<Typed, String>,
    money_scale: Option<u8>,
}

/// A `money` value is a count of its locale's smallest unit, and only the locale says how small that is. This session
/// has replaced the database's locale, so the query brings it back for one expression.
const MONEY_SCALE: &str = "
    SELECT scale, set_config('lc_monetary', 'C', scale IS NOT NULL)
    FROM (SELECT scale(left('0' || set_config('lc_monetary', reset_val, true), 1)::money::numeric) AS scale
          FROM pg_settings WHERE name = 'lc_monetary' OFFSET 0) locale";

const DEFINITIONS: &str = "
    SELECT t.oid,
           t.typnamespace = 'pg_catalog'::regnamespace AND t.oid < 10000 AND t.typtype IN ('b', 'r', 'm')
               AND t.typname !~ '^(reg|aclitem|gtsvector|pg_(?!lsn|snapshot))',
           nullif(t.typbasetype, 0), t.typtypmod,
           CASE WHEN t.typtype = 'b' AND t.typinput = 'array_in'::regproc THEN t.typelem END, t.typdelim = ',',
           ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
                 UNION SELECT rngsubtype FROM pg_range r
                       WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, (to_jsonb(r) ->> 'rngmultitypid')::oid)),
           ARRAY(SELECT concat(e.oid, '=', e.enumlabel) FROM pg_enum e WHERE enumtypid = t.oid
                 UNION SELECT concat(t.oid, '(', string_agg(concat(attnum, ':', atttypid), ',' ORDER BY attnum), ')')
                       FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
                       HAVING t.typrelid <> 0
                 UNION SELECT concat(t.oid, '#', relnatts) FROM pg_class WHERE oid = t.typrelid),
           ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid),
           ARRAY(SELECT xmin::text::oid FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid)
    FROM pg_type t WHERE t.oid = ANY ($1)";

impl Types {
    pub async fn read(session: &Session, used: BTreeSet<Typed>) -> Result<Self, SqlError> {
        let mut types = Self::default();
        let mut wanted: Vec<u32> = used.iter().map(|typed| typed.0).collect();
        while !wanted.is_empty() {
            for row in session.query_typed(DEFINITIONS, &[(&std::mem::take(&mut wanted), Type::OID_ARRAY)]).await? {
                let (base, modifier, element): (Option<u32>, _, _) =
                    (row.try_get(2)?, row.try_get(3)?, row.try_get(4)?);
                let mut parts: Vec<u32> = row.try_get(6)?;
                parts.extend(base.into_iter().chain(element));
                wanted.extend(&parts);
                let labels = row.try_get::<_, Vec<String>>(8)?.into_iter().zip(row.try_get::<_, Vec<u32>>(9)?);
                let definition = Definition {
                    portable: row.try_get(1)?,
                    domain_of: base.map(|base| (base, modifier)),
                    element,
                    comma_separated: row.try_get(5)?,
                    parts,
                    layouts: row.try_get(7)?,
                    labels: labels.map(|(name, version)| EnumLabel { name, version }).collect(),
                };
                types.definitions.insert(row.try_get(0)?, definition);
            }
            wanted.retain(|oid| !types.definitions.contains_key(oid));
        }

        let (oids, modifiers): (Vec<_>, Vec<_>) = used.into_iter().map(|typed| types.scalar(typed).0).unzip();
        let names = "SELECT o, m, coalesce(format_type(o, m), 'text') FROM unnest($1::oid[], $2::int4[]) u (o, m)";
        for row in session.query_typed(names, &[(&oids, Type::OID_ARRAY), (&modifiers, Type::INT4_ARRAY)]).await? {
            types.names.insert((row.try_get(0)?, row.try_get(1)?), row.try_get(2)?);
        }
        if types.definitions.contains_key(&Type::MONEY.oid()) {
            for row in session.query_typed(MONEY_SCALE, &[]).await? {
                types.money_scale = u8::try_from(row.try_get::<_, i32>(0)?).ok();
            }
        }
        Ok(types)
    }

    /// See [`crate::model::Column::money_scale`].
    pub fn money_scale(&self, typed: Typed) -> Option<u8> {
        self.money_scale.filter(|&scale| scale != USUAL_MONEY_SCALE && self.base(typed).0 == Type::MONEY.oid())
    }

    /// The kind of a column of this type, and its canonical type. A type that is not portable becomes text.
    pub fn column_type(&self, typed: Typed) -> (ColumnKind, String) {
        let (scalar, in_array) = self.scalar(typed);
        let definition = self.definitions.get(&scalar.0);
        let portable = definition.is_some_and(|definition| definition.portable && definition.element.is_none());
        match (self.names.get(&scalar).filter(|_| portable), in_array) {
            (Some(name), false) => (column_kind(scalar), name.clone()),
            (Some(name), true) => (ColumnKind::Other, format!("{name}[]")),
            (None, true) if definition.is_some_and(|definition| definition.comma_separated) => {
                (ColumnKind::Other, "text[]".into())
            }
            (None, _) => (ColumnKind::Other, "text".into()),
        }
    }

    /// Everything that the type's text form depends on, at any depth.
    pub fn layouts(&self, oid: u32) -> BTreeSet<String> {
        let Some(definition) = self.definitions.get(&oid) else { return BTreeSet::new() };
        definition.layouts.iter().cloned().chain(definition.parts.iter().flat_map(|&part| self.layouts(part))).collect()
    }

    /// The labels of every enum in the type, at any depth.
    pub fn labels(&self, oid: u32) -> Vec<EnumLabel> {
        let Some(definition) = self.definitions.get(&oid) else { return Vec::new() };
        definition.labels.iter().cloned().chain(definition.parts.iter().flat_map(|&part| self.labels(part))).collect()
    }

    pub fn label_location(&self, typed: Typed) -> LabelLocation {
        let ((scalar, _), in_array) = self.scalar(typed);
        let is_enum = self.definitions.get(&scalar).is_some_and(|definition| !definition.labels.is_empty());
        match (is_enum, in_array) {
            (true, true) => LabelLocation::ArrayElements,
            (false, _) if !self.labels(scalar).is_empty() => LabelLocation::Nested,
            _ => LabelLocation::WholeValue,
        }
    }

    /// Strips any domains and one level of array from a type. Also returns whether it was an array.
    fn scalar(&self, typed: Typed) -> (Typed, bool) {
        let (oid, modifier) = self.base(typed);
        match self.definitions.get(&oid).and_then(|definition| definition.element) {
            Some(element) => (self.base((element, modifier)), true),
            None => ((oid, modifier), false),
        }
    }

    fn base(&self, typed: Typed) -> Typed {
        self.definitions.get(&typed.0).and_then(|definition| definition.domain_of).map_or(typed, |base| self.base(base))
    }
}
