//! Loads files into staging tables. A load job takes seconds however small it is, so several run while the next file is
//! uploaded.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use reqwest::Method;
use serde_json::json;
use url::Url;
use uuid::Uuid;

use super::{BigQuery, Job, NAME, job_id};
use crate::{
    model::{Error, Reason, Result, TableName},
    target::warehouse::{client::malformed_response, http::Call, session::retry_while_busy},
};

/// BigQuery allows five changes to a table in ten seconds.
const MAX_JOBS_PER_TABLE: usize = 4;
const MAX_KEPT_BYTES: usize = 32 << 20;

/// The load jobs that may still be running, oldest first.
#[derive(Default)]
pub struct LoadJobs(Mutex<Vec<LoadJob>>);

struct LoadJob {
    table: TableName,
    job: Job,
    /// Kept so that the job can be repeated if BigQuery is busy.
    file: Bytes,
}

impl LoadJobs {
    pub fn forget(&self, table: &TableName) {
        self.lock().retain(|job| job.table != *table);
    }

    fn take_oldest(&self, table: &TableName) -> Option<LoadJob> {
        self.lock().extract_if(.., |job| job.table == *table).next()
    }

    fn take_oldest_if_full(&self, table: &TableName) -> Option<LoadJob> {
        let jobs = self.lock();
        let is_full = jobs.iter().filter(|job| job.table == *table).count() > MAX_JOBS_PER_TABLE
            || jobs.iter().map(|job| job.file.len()).sum::<usize>() > MAX_KEPT_BYTES;
        drop(jobs);
        is_full.then(|| self.take_oldest(table)).flatten()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<LoadJob>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BigQuery {
    pub(super) async fn add_load_job(&self, table: &TableName, file: Bytes) -> Result<()> {
        let job = self.start_load_job(table, file.clone()).await?;
        self.load_jobs.lock().push(LoadJob { table: table.clone(), job, file });
        while let Some(oldest) = self.load_jobs.take_oldest_if_full(table) {
            self.finish_load_job(oldest).await?;
        }
        Ok(())
    }

    pub(super) async fn finish_load_jobs(&self, table: &TableName) -> Result<()> {
        while let Some(oldest) = self.load_jobs.take_oldest(table) {
            self.finish_load_job(oldest).await?;
        }
        Ok(())
    }

    async fn finish_load_job(&self, LoadJob { table, job, file }: LoadJob) -> Result<()> {
        let again = || async { self.finish(self.start_load_job(&table, file.clone()).await?).await };
        let outcome = match self.finish(job).await {
            Err(error) if error.reason == Reason::ServerBusy => retry_while_busy(again).await,
            outcome => outcome,
        };
        // After `ServerBusy`, the caller would repeat its own call, which is for another file.
        outcome.map(drop).map_err(|error| match error.reason {
            Reason::ServerBusy => Error { reason: Reason::Unreachable, ..error },
            _ => error,
        })
    }

    async fn start_load_job(&self, table: &TableName, file: Bytes) -> Result<Job> {
        let id = job_id(Uuid::new_v4());
        let project = &self.settings.project;
        let load = json!({"load": {
            "destinationTable": {"projectId": project, "datasetId": table.schema, "tableId": table.name},
            "sourceFormat": "PARQUET",
            "parquetOptions": {"enableListInference": true},
            "createDisposition": "CREATE_NEVER",
            "writeDisposition": "WRITE_APPEND",
            "decimalTargetTypes": ["NUMERIC", "BIGNUMERIC"],
        }});
        let begin = Call::post(&self.url, &["upload", "bigquery", "v2", "projects", project, "jobs"]);
        let begun = self.http.send(begin.query("uploadType", "resumable").json(&self.job(&id, load)).safe()).await?;
        if !begun.is_success() {
            return Err(self.http.error_from(&begun));
        }
        let location = begun.header("location").and_then(|location| Url::parse(location).ok());
        let location = location.ok_or_else(|| malformed_response(NAME, "an upload URL"))?;
        // Keep the configured host. The token must go to no other, and a private endpoint returns the public host's
        // URL.
        let mut url = self.url.clone();
        url.set_path(location.path());
        url.set_query(location.query());
        let range = format!("bytes 0-{}/{}", file.len() - 1, file.len());
        let upload = Call::new(Method::PUT, &url, &[]).header("content-range", range);
        self.start(upload.body("application/octet-stream", file), id).await
    }
}
