//! The frame of a manifest or checkpoint: magic, format, length and checksum, then JSON, then any attached bytes.

use bytes::{BufMut, Bytes};
use serde::{Serialize, de::DeserializeOwned};

use crate::model::{Error, Reason, Result};

const MAGIC: &[u8; 8] = b"TAILRACE";
const FORMAT: u32 = 2;
const JSON_LIMIT: usize = 128 << 20;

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

pub fn open<T: DeserializeOwned>(key: &str, object: &Bytes) -> Result<(T, Bytes)> {
    let Some((header, body)) = object.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk::<12>) else {
        return Err(damaged(key, "is not a file that Tailrace wrote"));
    };
    let [format, length, checksum] = std::array::from_fn(|word| u32::from_be_bytes(header.as_chunks().0[word]));
    if format > FORMAT {
        return Err(Error::new(
            Reason::NewerFormat,
            format!("{key} in the File Zone has format {format}, and this Tailrace reads up to {FORMAT}"),
            "Run the newer version of Tailrace that wrote it.",
        ));
    }
    let (json, attached) = body.split_at_checked(length as usize).ok_or_else(|| damaged(key, "is cut short"))?;
    check_size(key, json.len())?;
    if crc32fast::hash(json) != checksum {
        return Err(damaged(key, "fails its checksum"));
    }
    let value = serde_json::from_slice(json).map_err(|error| damaged(key, &format!("cannot be read: {error}")))?;
    Ok((value, object.slice_ref(attached)))
}

pub fn damaged(key: &str, how: &str) -> Error {
    Error::new(
        Reason::ZoneDamaged,
        format!("{key} in the File Zone {how}"),
        "Put the file back from a backup. Or reload what it held: a failed table with `tailrace verify --repair` or by \
         skipping and including it, a failed River by deleting it and applying it again.",
    )
}

fn check_size(key: &str, bytes: usize) -> Result<()> {
    if bytes <= JSON_LIMIT {
        return Ok(());
    }
    Err(Error::new(
        Reason::LimitExceeded,
        format!("{key} in the File Zone describes more than {} MiB of tables and files", JSON_LIMIT >> 20),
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
    fn notices_any_changed_byte_and_any_cut() {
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
