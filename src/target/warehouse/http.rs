//! The one retry layer under every client that speaks HTTP.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::{
    Certificate, Method, Response,
    header::{HeaderMap, RETRY_AFTER},
};
use serde_json::Value as Json;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;
use url::Url;

use super::{
    Cells,
    auth::Login,
    client::{garbled, refusal, refused},
};
use crate::model::{Error, Reason, Result, Secret, backoff, testing};

const TRIES: u32 = 7;
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// Some vendors say nothing until a statement has ended.
const LONGEST_SILENCE: Duration = Duration::from_secs(3600);
const LONGEST_SILENCE_WHEN_SAFE: Duration = Duration::from_secs(300);

pub struct Http {
    client: reqwest::Client,
    vendor: &'static str,
    login: Login,
    /// Knows the vendor's own ways to say these things.
    judge: fn(&Reply) -> Option<Verdict>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// It had no effect, and may be sent again.
    Throttled,
    /// It may have had its effect.
    Unknown,
    Unauthorized,
    /// The caller reads what it says.
    Final,
}

pub struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: Vec<(&'static str, String)>,
    pub body: Bytes,
    /// It does no harm to send it twice.
    safe: bool,
    /// A parameter that says so when it is.
    again: Option<(&'static str, &'static str)>,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Call {
    /// Each part of `path` is one segment, whatever it holds.
    pub fn new(method: Method, base: &Url, path: &[&str]) -> Self {
        let mut url = base.clone();
        if let (Ok(mut segments), false) = (url.path_segments_mut(), path.is_empty()) {
            segments.pop_if_empty().extend(path);
        }
        Self { safe: method != Method::POST, method, url, headers: Vec::new(), body: Bytes::new(), again: None }
    }

    pub fn get(base: &Url, path: &[&str]) -> Self {
        Self::new(Method::GET, base, path)
    }

    pub fn post(base: &Url, path: &[&str]) -> Self {
        Self::new(Method::POST, base, path)
    }

    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.url.query_pairs_mut().append_pair(name, value);
        self
    }

    pub fn header(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    pub fn body(self, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self.header("content-type", content_type) }
    }

    pub fn json(self, body: &Json) -> Self {
        self.body("application/json", body.to_string())
    }

    pub fn form(self, pairs: &[(&str, &str)]) -> Self {
        let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        self.body("application/x-www-form-urlencoded", body)
    }

    pub fn safe(self) -> Self {
        Self { safe: true, ..self }
    }

    pub fn safe_with(self, name: &'static str, value: &'static str) -> Self {
        Self { again: Some((name, value)), ..self.safe() }
    }
}

impl Http {
    pub fn new(vendor: &'static str, login: Login, ca: Option<&Secret>) -> Result<Self> {
        // The HTTP client panics without a provider. This fails only if there is one already.
        #[allow(deprecated, reason = "ring is our one provider, though it has no post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("tailrace/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(20))
            // Servers close idle connections, and a request that meets that may not be safe to repeat.
            .pool_idle_timeout(Duration::from_secs(2))
            .read_timeout(LONGEST_SILENCE);
        if let Some(pem) = ca {
            let certificates = Certificate::from_pem_bundle(pem.expose().as_bytes()).ok().filter(|all| !all.is_empty());
            builder = builder.tls_certs_only(certificates.ok_or_else(|| invalid("caFrom holds no PEM certificate"))?);
        }
        let client =
            builder.build().map_err(|error| invalid(format!("TLS cannot be set up: {}", root_cause(&error))))?;
        Ok(Self { client, vendor, login, judge: |_| None })
    }

    pub fn judged_by(self, judge: fn(&Reply) -> Option<Verdict>) -> Self {
        Self { judge, ..self }
    }

    /// Any reply but one that is worth trying again, or that refuses the login.
    pub async fn send(&self, call: Call) -> Result<Reply> {
        self.exchange(call, false).await.map(|(reply, _)| reply)
    }

    /// The JSON of a reply that must be a success.
    pub async fn json(&self, call: Call) -> Result<Json> {
        let reply = self.send(call).await?;
        if !reply.is_success() {
            return Err(self.refusal(&reply));
        }
        reply.json().ok_or_else(|| garbled(self.vendor, "valid JSON"))
    }

    /// The lines of a success as they come, without their ends. Any other reply is whole, and has none.
    pub async fn lines(&self, call: Call) -> Result<(Reply, BoxStream<'static, Result<Vec<u8>>>)> {
        let (vendor, (reply, response)) = (self.vendor, self.exchange(call, true).await?);
        let chunks = futures::stream::iter(response).flat_map(Response::bytes_stream).map_err(std::io::Error::other);
        let lines = futures::stream::try_unfold(StreamReader::new(chunks.boxed()).split(b'\n'), async |mut lines| {
            Ok::<_, std::io::Error>(lines.next_segment().await?.map(|line| (line, lines)))
        });
        Ok((reply, lines.map_err(move |error| unreachable(vendor, &root_cause(&error))).boxed()))
    }

    pub fn refusal(&self, reply: &Reply) -> Error {
        match refusal(self.vendor, &self.said(reply)) {
            error if reply.status == 403 && error.reason == Reason::StatementFailed => {
                refused(self.vendor, Reason::PermissionDenied, &self.said(reply))
            }
            error => error,
        }
    }

    /// What a reply says, without our secrets.
    pub fn said(&self, reply: &Reply) -> String {
        let json = reply.json().unwrap_or_default();
        let places = [
            "/__type",
            "/error_code",
            "/message",
            "/Message",
            "/error/message",
            "/error",
            "/error_description",
            "/errors/0/description",
        ];
        let words: Vec<_> = places.iter().filter_map(|place| json.pointer(place)?.as_str()).collect();
        let text = if words.is_empty() { String::from_utf8_lossy(&reply.body).into_owned() } else { words.join(": ") };
        self.login.redact(if text.trim().is_empty() { format!("HTTP {}", reply.status) } else { text })
    }

    async fn exchange(&self, mut call: Call, streams: bool) -> Result<(Reply, Option<Response>)> {
        let (mut failures, mut renewed, mut doubtful) = (0, false, false);
        loop {
            let (verdict, error, asked_wait) = match self.attempt(&call, streams).await? {
                Ok((reply, response)) => {
                    let wait = reply.header(RETRY_AFTER.as_str()).and_then(|seconds| seconds.parse().ok());
                    let verdict = (self.judge)(&reply).unwrap_or(match reply.status {
                        401 => Verdict::Unauthorized,
                        429 => Verdict::Throttled,
                        503 if wait.is_some() => Verdict::Throttled,
                        408 | 500.. => Verdict::Unknown,
                        _ => Verdict::Final,
                    });
                    let reason = match verdict {
                        Verdict::Final => return Ok((reply, response)),
                        Verdict::Unauthorized => Reason::AuthenticationFailed,
                        Verdict::Throttled | Verdict::Unknown => Reason::Unreachable,
                    };
                    (verdict, refused(self.vendor, reason, &self.said(&reply)), wait.map(Duration::from_secs))
                }
                Err(Lost { sent, cause }) if !sent && cause.to_lowercase().contains("certificate") => {
                    let cause = format!("TLS with {} failed: {cause}", self.vendor);
                    return Err(Error::new(Reason::TlsFailed, cause, "Check the Target's address, and its CA."));
                }
                // A server that is down is the worker's to wait for, since it shows the error meanwhile.
                Err(Lost { sent: false, cause }) if failures >= 2 => return Err(unreachable(self.vendor, &cause)),
                Err(Lost { sent, cause }) => {
                    (if sent { Verdict::Unknown } else { Verdict::Throttled }, unreachable(self.vendor, &cause), None)
                }
            };
            failures += 1;
            doubtful |= verdict == Verdict::Unknown;
            let goes_on = match verdict {
                Verdict::Unauthorized => !std::mem::replace(&mut renewed, true) && self.login.forget().await,
                verdict => failures < TRIES && (verdict == Verdict::Throttled || call.safe),
            };
            if !goes_on {
                return Err(if doubtful { Error { reason: Reason::Unreachable, ..error } } else { error });
            }
            if let Some((name, value)) = call.again.take() {
                call = call.query(name, value);
            }
            tokio::time::sleep(asked_wait.unwrap_or(backoff(failures - 1, LONGEST_WAIT)).min(LONGEST_WAIT)).await;
        }
    }

    async fn attempt(&self, call: &Call, streams: bool) -> Result<Result<(Reply, Option<Response>), Lost>> {
        let mut request = self.client.request(call.method.clone(), call.url.clone()).body(call.body.clone());
        for (name, value) in &call.headers {
            request = request.header(*name, value);
        }
        let request = request.headers(self.login.headers(call).await?).build();
        let request = request.map_err(|_| invalid("A name or a secret holds a character that HTTP cannot carry"))?;
        let exchange = async {
            let response = self.client.execute(request).await?;
            let (status, headers) = (response.status(), response.headers().clone());
            let (body, rest) = match streams && status.is_success() {
                true => (Bytes::new(), Some(response)),
                false => (response.bytes().await?, None),
            };
            Ok::<_, reqwest::Error>((Reply { status: status.as_u16(), headers, body }, rest))
        };
        let patience = if call.safe && !streams { LONGEST_SILENCE_WHEN_SAFE } else { LONGEST_SILENCE };
        Ok(match tokio::time::timeout(testing::interval("SILENCE_MS", patience), exchange).await {
            Ok(outcome) => {
                outcome.map_err(|error| Lost { sent: !error.is_connect(), cause: root_cause(&error.without_url()) })
            }
            Err(_) => Err(Lost { sent: true, cause: "it did not answer in time".into() }),
        })
    }
}

struct Lost {
    sent: bool,
    cause: String,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn says(&self, words: &[&str]) -> bool {
        !self.is_success() && words.iter().any(|word| memchr::memmem::find(&self.body, word.as_bytes()).is_some())
    }

    pub fn json(&self) -> Option<Json> {
        exact_json(&self.body)
    }
}

/// JSON in which every number has become a string of its digits, since parsing one could round it.
pub fn exact_json(text: &[u8]) -> Option<Json> {
    let (mut quoted, mut in_string, mut escaped, mut in_number) = (Vec::with_capacity(text.len()), false, false, false);
    for &byte in text {
        let is_numeric = !in_string && (matches!(byte, b'0'..=b'9' | b'-') || in_number && b"+.eE".contains(&byte));
        if std::mem::replace(&mut in_number, is_numeric) != is_numeric {
            quoted.push(b'"');
        }
        in_string ^= byte == b'"' && !escaped;
        escaped = in_string && byte == b'\\' && !escaped;
        quoted.push(byte);
    }
    serde_json::from_slice(&quoted).ok()
}

/// A string, or "" for anything else.
pub fn text(json: &Json) -> &str {
    json.as_str().unwrap_or_default()
}

pub fn items(json: &Json) -> &[Json] {
    json.as_array().map_or(&[], Vec::as_slice)
}

pub fn cell(json: &Json) -> Option<String> {
    (!json.is_null()).then(|| json.as_str().map_or_else(|| json.to_string(), Into::into))
}

/// From an array of arrays.
pub fn rows(json: &Json) -> Vec<Cells> {
    items(json).iter().map(|row| items(row).iter().map(cell).collect()).collect()
}

/// The Target's own address, or else the vendor's.
pub fn address(endpoint: Option<&String>, usual: &str) -> Result<Url> {
    let url = Url::parse(endpoint.map_or(usual, String::as_str)).ok();
    let url = url.filter(|url| ["http", "https"].contains(&url.scheme()) && !url.authority().contains('@'));
    url.ok_or_else(|| invalid("The warehouse's address is not an http:// or https:// address without a login"))
}

/// Asks until `ask` has an answer. A statement may be running meanwhile, so no error says that it has failed.
pub async fn poll<T, F: Future<Output = Result<Option<T>>>>(ask: impl Fn() -> F) -> Result<T> {
    let mut wait = Duration::from_millis(20);
    loop {
        if let Some(answer) = ask().await.map_err(|error| Error { reason: Reason::Unreachable, ..error })? {
            return Ok(answer);
        }
        tokio::time::sleep(wait).await;
        wait = (wait * 3 / 2).min(Duration::from_secs(3));
    }
}

pub fn invalid(cause: impl Into<String>) -> Error {
    Error::new(Reason::InvalidSpec, cause, "Correct the Target or its Secret.")
}

pub fn unreachable(vendor: &str, cause: &str) -> Error {
    let remedy = "Check the Target's address, and that the worker may reach it. Tailrace tries again.";
    Error::new(Reason::Unreachable, format!("{vendor} cannot be reached: {cause}"), remedy)
}

fn root_cause(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_their_digits_and_strings_stay() {
        let json = exact_json(br#"[-1.7976931348623157E+308,true,null,"a\\",12345678901234567890123,"\"1"]"#).unwrap();
        assert_eq!(
            json,
            serde_json::json!(["-1.7976931348623157E+308", true, null, "a\\", "12345678901234567890123", "\"1"])
        );
    }
}
