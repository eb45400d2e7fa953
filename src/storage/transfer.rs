//! Uploads and downloads local files that are too large to hold in memory.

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
const MAX_PARTS: u64 = 10_000;

impl Store {
    /// Writes atomically: a reader sees either the old content or the new.
    pub async fn upload(&self, key: &str, file: &Path) -> Result<()> {
        self.backend.upload(key, file).await.map_err(self.to_error("write", key))
    }

    pub async fn download(&self, key: &str, file: &Path) -> Result<()> {
        self.backend.download(key, file).await.map_err(self.to_error("read", key))
    }
}

impl Bucket {
    pub(super) async fn upload_file(&self, key: &str, file: &Path) -> io::Result<()> {
        let bytes = tokio::fs::metadata(file).await?.len();
        if bytes <= PART_BYTES {
            return super::Backend::put(self, key, tokio::fs::read(file).await?.into()).await;
        }
        let io_error = |error| self.io_error(error);
        let upload = self.objects.put_multipart(&path(key)?).await.map_err(io_error)?;
        let mut parts = WriteMultipart::new_with_chunk_size(upload, PART_BYTES.max(bytes.div_ceil(MAX_PARTS)) as usize);
        let sent = async {
            let mut file = File::open(file).await?;
            let mut buffer = vec![0; 1 << 20];
            while let length @ 1.. = file.read(&mut buffer).await? {
                parts.wait_for_capacity(1).await.map_err(io_error)?;
                parts.write(&buffer[..length]);
            }
            Ok(())
        };
        match sent.await {
            Ok(()) => parts.finish().await.map(drop).map_err(io_error),
            Err(error) => {
                let _ = parts.abort().await;
                Err(error)
            }
        }
    }

    pub(super) async fn download_file(&self, key: &str, file: &Path) -> io::Result<()> {
        let mut chunks = self.objects.get(&path(key)?).await.map_err(|error| self.io_error(error))?.into_stream();
        let mut file = File::create(file).await?;
        while let Some(chunk) = chunks.try_next().await.map_err(|error| self.io_error(error))? {
            file.write_all(&chunk).await?;
        }
        file.flush().await
    }
}
