//! Files that are too large for memory, to and from the local disk.

use std::{io, path::Path};

use futures::TryStreamExt;
use object_store::{ObjectStoreExt, WriteMultipart};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncWriteExt},
};

use super::{
    Store,
    bucket::{Bucket, path},
};
use crate::model::Result;

const PART_BYTES: u64 = 5 << 20;
const MOST_PARTS: u64 = 10_000;

impl Store {
    /// A reader sees the old content or the new, never a part.
    pub async fn upload(&self, key: &str, file: &Path) -> Result<()> {
        self.0.upload(key, file).await.map_err(self.explain("write", key))
    }

    pub async fn download(&self, key: &str, file: &Path) -> Result<()> {
        self.0.download(key, file).await.map_err(self.explain("read", key))
    }
}

impl Bucket {
    pub(super) async fn send(&self, key: &str, file: &Path) -> io::Result<()> {
        let bytes = tokio::fs::metadata(file).await?.len();
        if bytes <= PART_BYTES {
            return super::Backend::put(self, key, tokio::fs::read(file).await?.into()).await;
        }
        let failure = |error| self.failure(error);
        let upload = self.objects.put_multipart(&path(key)?).await.map_err(failure)?;
        let mut parts =
            WriteMultipart::new_with_chunk_size(upload, PART_BYTES.max(bytes.div_ceil(MOST_PARTS)) as usize);
        let sent = async {
            let (mut file, mut buffer) = (File::open(file).await?, vec![0; 1 << 20]);
            while let length @ 1.. = file.read(&mut buffer).await? {
                parts.wait_for_capacity(1).await.map_err(failure)?;
                parts.write(&buffer[..length]);
            }
            Ok(())
        };
        match sent.await {
            Ok(()) => parts.finish().await.map(drop).map_err(failure),
            Err(error) => {
                let _ = parts.abort().await;
                Err(error)
            }
        }
    }

    pub(super) async fn fetch(&self, key: &str, file: &Path) -> io::Result<()> {
        let mut pieces = self.objects.get(&path(key)?).await.map_err(|error| self.failure(error))?.into_stream();
        let mut file = File::create(file).await?;
        while let Some(piece) = pieces.try_next().await.map_err(|error| self.failure(error))? {
            file.write_all(&piece).await?;
        }
        file.flush().await
    }
}
