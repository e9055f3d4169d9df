//! AWS's standard chain of credentials. `reqsign` has each link, and is given our way to do input and output.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, fmt, fs, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use object_store::aws::{AwsCredential, AwsCredentialProvider};
use object_store::{CredentialProvider, StaticCredentialProvider};
use reqsign_aws_core::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, DefaultCredentialProvider,
    ECSCredentialProvider, IMDSv2CredentialProvider, ProcessCredentialProvider, SharedConfig,
};
use reqsign_core::{
    CommandExecute, CommandOutput, Context, FileRead, HttpSend, ProvideCredential, SigningCredential,
    StaticEnv,
};
use reqsign_crypto_rustcrypto::RustCryptoProvider;

use super::transport::{METADATA_TIMEOUT, no_credentials};
use crate::io::remote::client::Client;
use crate::io::remote::retry::{Attempt, Failure, Retry};
use crate::io::remote::variable;
use crate::{Error, ErrorKind, Result};

/// The last temporary credentials of this process. Getting them takes requests, or a program that may prompt the user.
static LAST: Mutex<Option<Remembered>> = Mutex::new(None);

struct Remembered {
    variables: HashMap<String, String>,
    credential: Credential,
}

/// The `AWS_*` variables. An empty one counts as unset.
pub(super) fn variables() -> HashMap<String, String> {
    let text =
        env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    text.filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty()).collect()
}

/// `region` is where roles are assumed, once it is known.
pub(super) fn context(client: &Client, region: Option<&str>) -> Context {
    let mut envs = variables();
    envs.extend(region.map(|region| ("AWS_REGION".to_owned(), region.to_owned())));
    let system = System(client.http.clone());
    Context::new()
        .with_env(StaticEnv { home_dir: env::home_dir(), envs })
        .with_file_read(system.clone())
        .with_http_send(system.clone())
        .with_command_execute(system)
        .with_crypto(RustCryptoProvider::new())
}

/// Credentials that are got again shortly before they expire.
pub(super) struct Credentials {
    context: Context,
    /// It keeps an SSO session's refreshed token.
    configured: DefaultCredentialProvider,
    current: futures_util::lock::Mutex<Credential>,
}

impl Credentials {
    /// `None` if nothing is configured, and the machine has no role.
    pub(super) fn find(client: &Client, region: &str) -> Result<Option<AwsCredentialProvider>> {
        let builder = DefaultCredentialProvider::builder();
        let configured = builder.no_web_identity().no_process().no_ecs().no_imds().build();
        let mut found =
            Self { context: context(client, Some(region)), configured, current: Default::default() };
        let variables = variables();
        if variables.contains_key("AWS_ACCESS_KEY_ID") != variables.contains_key("AWS_SECRET_ACCESS_KEY") {
            let cause = "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set";
            return Err(Error::new(ErrorKind::BadArgument, cause));
        }
        // A forked child may have inherited the lock, so it is never waited for.
        if let Ok(last) = LAST.try_lock()
            && let Some(last) = &*last
            && last.variables == variables
            && last.credential.is_valid()
        {
            *found.current.get_mut() = last.credential.clone();
            return Ok(Some(Arc::new(found)));
        }
        let Some(credential) = client.retry(|| client.wait(client.timeouts.outage, found.fetch())?)? else {
            return Ok(None);
        };
        if credential.expires_in.is_some()
            && let Ok(mut last) = LAST.try_lock()
        {
            *last = Some(Remembered { variables, credential: credential.clone() });
        }
        *found.current.get_mut() = credential;
        Ok(Some(Arc::new(found)))
    }

    /// For requests that are not signed. Left to itself, the store would look for credentials.
    pub(super) fn none() -> AwsCredentialProvider {
        let blank = AwsCredential { key_id: String::new(), secret_key: String::new(), token: None };
        Arc::new(StaticCredentialProvider::new(blank))
    }

    /// The crate's own chain passes over a link that fails, and so could act as the machine's role by mistake.
    async fn fetch(&self) -> Attempt<Option<Credential>> {
        let context = &self.context;
        let mut found = self.configured.provide_credential(context).await;
        // That refuses a profile's role with no source profile, though a web identity may stand in for one.
        if found.is_err()
            && let Ok(profile) = SharedConfig::new().load(context).await
            && let (Some(role), Some(token)) =
                (profile.get("role_arn"), profile.get("web_identity_token_file"))
        {
            let identity =
                AssumeRoleWithWebIdentityCredentialProvider::with_config(role.into(), token.into());
            found = identity.provide_credential(context).await;
        }
        if matches!(found, Ok(None)) {
            found = AssumeRoleWithWebIdentityCredentialProvider::default().provide_credential(context).await;
        }
        if matches!(found, Ok(None)) {
            found = ProcessCredentialProvider::default().provide_credential(context).await;
        }
        if matches!(found, Ok(None)) {
            found = ECSCredentialProvider::default().provide_credential(context).await;
        }
        if matches!(found, Ok(None)) {
            let role = IMDSv2CredentialProvider::default();
            let answer = tokio::time::timeout(METADATA_TIMEOUT, role.provide_credential(context)).await;
            return Ok(answer.ok().and_then(|answer| answer.ok()).flatten());
        }
        found.map_err(|error| Failure {
            retry: if error.is_retryable() { Retry::WithBackoff } else { Retry::Never },
            error: no_credentials(Error::new(ErrorKind::Io(io::ErrorKind::Other), error)),
        })
    }

    async fn get(&self) -> Attempt<Arc<AwsCredential>> {
        let mut current = self.current.lock().await;
        if !current.is_valid() {
            let gone =
                || Failure::transient(io::ErrorKind::Other, "the credentials expire, and none replace them");
            *current = self.fetch().await?.ok_or_else(gone)?;
        }
        let Credential { access_key_id, secret_access_key, session_token, .. } = current.clone();
        Ok(Arc::new(AwsCredential {
            key_id: access_key_id,
            secret_key: secret_access_key,
            token: session_token,
        }))
    }
}

impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    fn get_credential<'provider: 'future, 'future>(
        &'provider self,
    ) -> BoxFuture<'future, object_store::Result<Arc<AwsCredential>>> {
        let wrap = |failure| object_store::Error::Generic { store: "S3", source: Box::new(failure) };
        Box::pin(async move { self.get().await.map_err(wrap) })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Credentials")
    }
}

/// The machine's files, programs and network.
#[derive(Clone, Debug)]
struct System(reqwest::Client);

impl FileRead for System {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        Ok(fs::read(path)?)
    }
}

impl HttpSend for System {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        let send = async {
            let response = self.0.execute(to_configured_sts(request.try_into()?)?).await?;
            let mut reply = http::Response::new(Bytes::new());
            *reply.status_mut() = response.status();
            *reply.headers_mut() = response.headers().clone();
            *reply.body_mut() = response.bytes().await?;
            Ok::<_, Failure>(reply)
        };
        send.await.map_err(|failure| reqsign_core::Error::unexpected(failure.to_string()).set_retryable(true))
    }
}

/// The crate assumes a profile's role at AWS's own address, even where the variables name another.
fn to_configured_sts(mut request: reqwest::Request) -> Result<reqwest::Request> {
    let is_for_sts =
        request.url().host_str().is_some_and(|host| host.starts_with("sts.") && host.contains(".amazonaws."));
    if is_for_sts
        && let Some(endpoint) = variable("AWS_ENDPOINT_URL_STS").or_else(|| variable("AWS_ENDPOINT_URL"))
    {
        let mut url = reqwest::Url::parse(&endpoint).map_err(Error::bad_address)?;
        url.set_query(request.url().query());
        *request.url_mut() = url;
    }
    Ok(request)
}

impl CommandExecute for System {
    async fn command_execute(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> reqsign_core::Result<CommandOutput> {
        let mut command = Command::new(program);
        // Its prompts go to the user. Standard input may be a model.
        command.args(arguments).stdin(Stdio::null()).stderr(Stdio::inherit());
        let output =
            tokio::task::spawn_blocking(move || command.output()).await.map_err(io::Error::other)??;
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: Vec::new(),
        })
    }
}
