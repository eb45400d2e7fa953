//! The file format of manifests, zone checkpoints and the zone's other metadata.
//!
//! A file has a magic string, the format number, and the JSON's length and checksum. The JSON follows, and then any
//! attached bytes.

use bytes::{BufMut, Bytes};
use serde::{Serialize, de::DeserializeOwned};

use crate::model::{Error, Reason, Result};

const MAGIC: &[u8; 8] = b"TAILRACE";
const FORMAT: u32 = 2;
const JSON_LIMIT: usize = 128 << 20;

/// Encodes `value` and the attached bytes as one file. `key` is used only in errors.
pub fn seal(key: &str, value: &impl Serialize, attached: &[Bytes]) -> Result<Bytes> {
    let json = serde_json::to_vec(value).map_err(Error::internal)?;
    check_size(key, json.len())?;
    let mut object = Vec::with_capacity(20 + json.len() + attached.iter().map(Bytes::len).sum::<usize>());
    object.put_slice(MAGIC);
    object.put_u32(FORMAT);
    object.put_u32(json.len() as u32);
    object.put_u32(crc32fast::hash(&json));
    object.put_slice(&json);
    attached.iter().for_each(|bytes| object.put_slice(bytes));
    Ok(object.into())
}

/// Verifies and decodes a file. Returns its value and its attached bytes.
pub fn open<T: DeserializeOwned>(key: &str, object: &Bytes) -> Result<(T, Bytes)> {
    let Some((header, body)) = object.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk::<12>) else {
        return Err(damaged(key, "is not a file that Tailrace wrote"));
    };
    let [format, length, checksum] = std::array::from_fn(|word| u32::from_be_bytes(header.as_chunks().0[word]));
    if format > FORMAT {
        return Err(Error::new(
            Reason::NewerFormat,
            format!(
                "{key} in the File Zone has format {format}, but this version of Tailrace reads only up to {FORMAT}"
            ),
            "Run the newer version of Tailrace that wrote it.",
        ));
    }
    let (json, attached) = body.split_at_checked(length as usize).ok_or_else(|| damaged(key, "is truncated"))?;
    check_size(key, json.len())?;
    if crc32fast::hash(json) != checksum {
        return Err(damaged(key, "fails its checksum"));
    }
    let value = serde_json::from_slice(json).map_err(|error| damaged(key, &format!("cannot be read: {error}")))?;
    Ok((value, object.slice_ref(attached)))
}

/// Creates the error for a damaged file. `problem` continues a sentence about the file, such as "is missing".
pub fn damaged(key: &str, problem: &str) -> Error {
    Error::new(
        Reason::ZoneDamaged,
        format!("{key} in the File Zone {problem}"),
        "Restore the file from a backup. Otherwise, if one table has failed, run `tailrace verify --repair`, or skip \
         the table and include it again. If the whole River has failed, delete it and apply it again.",
    )
}

fn check_size(key: &str, bytes: usize) -> Result<()> {
    if bytes <= JSON_LIMIT {
        return Ok(());
    }
    Err(Error::new(
        Reason::LimitExceeded,
        format!(
            "{key} in the File Zone exceeds the limit of {} MiB of metadata about tables and files",
            JSON_LIMIT >> 20
        ),
        "Spread the tables over several Rivers.",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Bytes {
        seal("k", &["a", "b"], &[Bytes::from("rows")]).unwrap()
    }

    #[test]
    fn opens_what_it_sealed() {
        assert_eq!(open::<Vec<String>>("k", &sample()).unwrap(), (vec!["a".into(), "b".into()], "rows".into()));
    }

    #[test]
    fn detects_any_changed_byte_and_any_truncation() {
        let described = sample().len() - "rows".len();
        for at in 0..described {
            let mut object = sample().to_vec();
            object[at] ^= 0x10;
            assert!(open::<Vec<String>>("k", &object.into()).is_err(), "byte {at}");
            assert!(open::<Vec<String>>("k", &sample().slice(..at)).is_err(), "cut at {at}");
        }
    }

    #[test]
    fn refuses_a_newer_format_and_deep_nesting() {
        let mut object = sample().to_vec();
        object[11] = FORMAT as u8 + 1;
        assert_eq!(open::<Vec<String>>("k", &object.into()).unwrap_err().reason, Reason::NewerFormat);
        let nested = (0..200).fold(serde_json::json!(0), |inner, _| serde_json::json!([inner]));
        let error = open::<serde_json::Value>("k", &seal("k", &nested, &[]).unwrap()).unwrap_err();
        assert_eq!(error.reason, Reason::ZoneDamaged);
    }
}
