//! Deletion vectors. Each is a Roaring bitmap of a data file's deleted rows, which Tailrace writes to its own file.

use bytes::BufMut;
use roaring::{RoaringBitmap, RoaringTreemap};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::{
    model::{Error, Result},
    target::lake::{LakeRoot, unreadable},
};

const MAGIC: [u8; 4] = 1_681_511_377_u32.to_le_bytes();
const Z85: &[u8; 85] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#";

/// A descriptor's `storageType`, `pathOrInlineDv`, `offset` and `sizeInBytes`.
type Descriptor = (String, String, Option<usize>, usize);

/// Writes a deletion vector, and returns its descriptor.
pub async fn write(root: &LakeRoot, folder: &str, rows: &RoaringBitmap) -> Result<Value> {
    let (id, mut vector) = (Uuid::new_v4(), MAGIC.to_vec());
    RoaringTreemap::from_bitmaps([(0, rows.clone())]).serialize_into(&mut vector).map_err(Error::internal)?;
    let mut content = vec![1];
    content.put_u32(vector.len() as u32);
    content.put_slice(&vector);
    content.put_u32(crc32fast::hash(&vector));
    root.store.put(&format!("{folder}/deletion_vector_{id}.bin"), content.into()).await?;
    Ok(json!({"storageType": "u", "pathOrInlineDv": to_z85(id.as_bytes()), "offset": 1, "sizeInBytes": vector.len(),
              "cardinality": rows.len()}))
}

pub async fn read(root: &LakeRoot, folder: &str, descriptor: &str) -> Result<RoaringBitmap> {
    let read_error = || unreadable(&format!("A deletion vector of {folder}"), "it is damaged");
    let (_, inline, offset, size): Descriptor = serde_json::from_str(descriptor).map_err(|_| read_error())?;
    let (content, start) = match key(root, folder, descriptor) {
        Some(key) => (root.get(&key).await?, offset.unwrap_or(1).saturating_add(4)),
        None => (from_z85(&inline).ok_or_else(read_error)?.into(), 0),
    };
    let (vector, rest) = content.get(start..).and_then(|rest| rest.split_at_checked(size)).ok_or_else(read_error)?;
    let checksum_matches = start == 0 || rest.starts_with(&crc32fast::hash(vector).to_be_bytes());
    let bitmap = vector.strip_prefix(&MAGIC).filter(|_| checksum_matches).ok_or_else(read_error)?;
    let rows = RoaringTreemap::deserialize_from(bitmap).map_err(|_| read_error())?;
    Ok(rows.bitmaps().find(|(high, _)| *high == 0).map(|(_, rows)| rows.clone()).unwrap_or_default())
}

/// Returns the key of the file that holds a deletion vector, or `None` if it is not in a file of this lake.
pub fn key(root: &LakeRoot, folder: &str, descriptor: &str) -> Option<String> {
    let (storage, path, ..): Descriptor = serde_json::from_str(descriptor).ok()?;
    match storage.as_str() {
        "p" => root.key(&path).ok(),
        "u" => {
            let (prefix, id) = path.split_at_checked(path.len().checked_sub(20)?)?;
            let (id, slash) = (Uuid::from_slice(&from_z85(id)?).ok()?, if prefix.is_empty() { "" } else { "/" });
            Some(format!("{folder}/{prefix}{slash}deletion_vector_{id}.bin"))
        }
        _ => None,
    }
}

fn to_z85(bytes: &[u8; 16]) -> String {
    let digits = |word: &[u8; 4]| {
        let word = u32::from_be_bytes(*word);
        (0..5).rev().map(move |power| char::from(Z85[(word / 85_u32.pow(power) % 85) as usize]))
    };
    bytes.as_chunks().0.iter().flat_map(digits).collect()
}

fn from_z85(text: &str) -> Option<Vec<u8>> {
    let append =
        |sum: u32, digit: &u8| sum.checked_mul(85)?.checked_add(Z85.iter().position(|own| own == digit)? as u32);
    let words = text.as_bytes().chunks(5).map(|digits| digits.iter().try_fold(0, append).map(u32::to_be_bytes));
    Some(words.collect::<Option<Vec<_>>>()?.concat())
}
