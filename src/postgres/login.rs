//! The startup and authentication of a replication connection. For SQL sessions, tokio-postgres does this.

use bytes::{Buf, Bytes};
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
    },
    message::frontend,
};
use tokio_postgres::config::ChannelBinding;

use super::{
    errors::PgError,
    options::ConnectOptions,
    session_settings::ServerParameters,
    wire::{MessageReader, MessageWriter, strings, truncated},
};

const ACCEPTED: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

pub struct Login<'a> {
    pub reader: &'a mut MessageReader,
    pub writer: &'a mut MessageWriter,
    pub options: &'a ConnectOptions,
    pub binding: Option<Vec<u8>>,
}

impl Login<'_> {
    pub async fn run(mut self, application_name: &str) -> Result<ServerParameters, PgError> {
        let options = self.options;
        let mut parameters = vec![
            ("user", options.user.as_str()),
            ("database", &options.database),
            ("replication", "database"),
            ("application_name", application_name),
            ("client_encoding", "UTF8"),
        ];
        if let Some(server_options) = &options.server_options {
            parameters.push(("options", server_options));
        }
        self.writer.send(|out| frontend::startup_message(parameters, out)).await?;
        self.authenticate().await?;
        self.read_parameters().await
    }

    async fn authenticate(&mut self) -> Result<(), PgError> {
        let (method, mut body) = self.read_request().await?;
        if method != SASL {
            self.check_binding_is_optional()?;
        }
        match method {
            ACCEPTED => return Ok(()),
            CLEARTEXT => {
                let password = password(self.options)?;
                self.writer.send(|out| frontend::password_message(password, out)).await?;
            }
            MD5 => {
                let salt = body.try_get_u32().map_err(truncated)?.to_be_bytes();
                let hash = md5_hash(self.options.user.as_bytes(), password(self.options)?, salt);
                self.writer.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            SASL => self.scram(strings(&body).collect()).await?,
            _ => return Err(unsupported()),
        }
        self.expect(ACCEPTED).await.map(drop)
    }

    async fn scram(&mut self, offered: Vec<String>) -> Result<(), PgError> {
        let offers = |mechanism| offered.iter().any(|name| name == mechanism);
        let binding = self.binding.take().filter(|_| self.options.channel_binding != ChannelBinding::Disable);
        let (mechanism, binding) = match binding {
            Some(hash) if offers(SCRAM_SHA_256_PLUS) => {
                (SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
            }
            _ if !offers(SCRAM_SHA_256) => return Err(unsupported()),
            // Announcing support for channel binding lets the server detect that its offer was removed in transit.
            Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
        };
        if mechanism != SCRAM_SHA_256_PLUS {
            self.check_binding_is_optional()?;
        }
        let failed = |error| PgError::Login(format!("the SCRAM exchange failed: {error}"));
        let mut scram = ScramSha256::new(password(self.options)?, binding);
        self.writer.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        scram.update(&self.expect(SASL_CONTINUE).await?).map_err(failed)?;
        self.writer.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        scram.finish(&self.expect(SASL_FINAL).await?).map_err(failed)
    }

    fn check_binding_is_optional(&self) -> Result<(), PgError> {
        match self.options.channel_binding {
            ChannelBinding::Require => {
                Err(PgError::Login("channel_binding is require, but the server did not use channel binding".into()))
            }
            _ => Ok(()),
        }
    }

    async fn read_request(&mut self) -> Result<(u32, Bytes), PgError> {
        let mut frame = self.reader.next().await?;
        match frame.tag {
            b'R' => Ok((frame.body.try_get_u32().map_err(truncated)?, frame.body)),
            _ => Err(frame.unexpected()),
        }
    }

    async fn expect(&mut self, wanted: u32) -> Result<Bytes, PgError> {
        let (step, body) = self.read_request().await?;
        if step == wanted { Ok(body) } else { Err(PgError::protocol("an authentication message out of order")) }
    }

    async fn read_parameters(&mut self) -> Result<ServerParameters, PgError> {
        let mut parameters = ServerParameters::default();
        loop {
            let frame = self.reader.next().await?;
            match frame.tag {
                b'S' => {
                    let mut parts = strings(&frame.body);
                    match (parts.next().as_deref(), parts.next()) {
                        (Some("server_version"), Some(value)) => parameters.server_version = value,
                        (Some("server_encoding"), Some(value)) => parameters.server_encoding = value,
                        _ => {}
                    }
                }
                b'K' => {}
                b'Z' => return Ok(parameters),
                _ => return Err(frame.unexpected()),
            }
        }
    }
}

fn password(options: &ConnectOptions) -> Result<&[u8], PgError> {
    let password = options.password.as_ref().map(|password| password.expose().as_bytes());
    password.ok_or_else(|| PgError::Login("the server requires a password, but the connection has none".into()))
}

fn unsupported() -> PgError {
    PgError::Login("the server requires an authentication method other than SCRAM, MD5, password or certificate".into())
}
