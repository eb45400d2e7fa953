//! Cutting a table into chunks of pages.

use std::{collections::HashMap, ops::Range};

use crate::{
    model::{Fingerprint, Position, Result, testing},
    postgres::{Session, Side, SqlContext},
    zone::{Extent, GenerationState, SnapshotStep},
};

/// On disk, large values included. A chunk holds a lock, and a restart repeats it, so it should take about a second.
const CHUNK_BYTES: f64 = (32 << 20) as f64;

pub struct Chunk {
    pub number: u32,
    pub extent: Extent,
    /// None for all of them.
    pages: Option<Range<u32>>,
    /// A condition on the rows.
    only: String,
}

struct Size {
    filenode: u32,
    pages: u32,
    bytes: f64,
    rows: f64,
}

/// Measured after the point was taken, so that every row of that point lies within them.
pub struct Sizes(HashMap<u32, Size>);

impl Sizes {
    pub async fn read(session: &Session, logs: &[GenerationState]) -> Result<Self> {
        let oids: Vec<u32> =
            logs.iter().flat_map(|log| &log.tracked.fingerprint.leaves).map(|member| member.oid).collect();
        let sizes = "
            SELECT oid, relfilenode, pages::oid, bytes::float8,
                   CASE WHEN reltuples > 0 AND relpages > 0 THEN reltuples::float8 / relpages * pages
                        ELSE coalesce(nullif(pg_stat_get_live_tuples(oid), 0), pages * 50) END
            FROM (SELECT c.oid, relfilenode, reltuples, relpages, coalesce(pg_table_size(c.oid), 0) AS bytes,
                         coalesce(pg_relation_size(c.oid), 0) / current_setting('block_size')::int AS pages
                  FROM pg_class c WHERE c.oid = ANY ($1)) measured";
        let read = async {
            let size = |row: tokio_postgres::Row| {
                Ok((
                    row.try_get(0)?,
                    Size {
                        filenode: row.try_get(1)?,
                        pages: row.try_get(2)?,
                        bytes: row.try_get(3)?,
                        rows: row.try_get(4)?,
                    },
                ))
            };
            session.query(sizes, &[&oids]).await?.into_iter().map(size).collect::<Result<_, tokio_postgres::Error>>()
        };
        read.await.map(Self).context(Side::Source, "measure the tables")
    }

    /// A member that has gone gets a file node of zero, which its chunk will notice.
    pub fn plan(&self, fingerprint: &Fingerprint, point: Position) -> SnapshotStep {
        let gone = Size { filenode: 0, pages: 0, bytes: 0.0, rows: 0.0 };
        let sizes = || fingerprint.leaves.iter().map(|member| (member.oid, self.0.get(&member.oid).unwrap_or(&gone)));
        let extent = |(oid, size): (u32, &Size)| {
            let chunks =
                testing::setting("CHUNK_ROWS").map_or(size.bytes / CHUNK_BYTES, |rows| size.rows / rows as f64);
            let pages_a_chunk = size.pages.div_ceil((chunks.ceil() as u32).max(1)).max(1);
            Extent { oid, filenode: size.filenode, pages: size.pages, pages_per_chunk: pages_a_chunk }
        };
        SnapshotStep::Planned {
            position: point,
            extents: sizes().map(extent).collect(),
            rows_estimated: sizes().map(|(_, size)| size.rows as u64).sum(),
        }
    }
}

pub fn chunks(extents: &[Extent], only: &str) -> impl Iterator<Item = Chunk> {
    let pieces = extents.iter().flat_map(|extent| (0..extent.chunks()).map(move |piece| (extent, piece)));
    pieces.zip(0..).map(|((extent, piece), number)| {
        let first = piece * extent.pages_per_chunk;
        let pages =
            (extent.chunks() > 1).then(|| first..extent.pages.min(first.saturating_add(extent.pages_per_chunk)));
        Chunk { number, extent: extent.clone(), pages, only: only.into() }
    })
}

impl Chunk {
    pub fn condition(&self, version: u32) -> String {
        format!("{} AND {}", self.places(version), self.only)
    }

    fn places(&self, version: u32) -> String {
        match &self.pages {
            None => "true".into(),
            Some(Range { start, end }) if version >= 14 => format!("ctid >= '({start},0)' AND ctid < '({end},0)'"),
            // Older servers would scan the whole table for a range, so name every place that a row can have.
            Some(Range { start, end }) => format!(
                "ctid = ANY (ARRAY(SELECT concat('(', page, ',', slot, ')')::tid FROM generate_series({start}, {}) page, \
                 generate_series(1, (current_setting('block_size')::int - 24) / 28) slot))",
                end - 1
            ),
        }
    }
}
