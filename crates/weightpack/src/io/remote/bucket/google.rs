//! Connecting to a bucket of Google Cloud Storage.

use std::sync::Arc;

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};

use super::transport::{Transport, failure, no_credentials};
use super::{Connection, check_endpoint, no_retries};
use crate::Result;
use crate::io::remote::client::Client;
use crate::io::remote::variable;

pub(super) fn connect(bucket: &str, client: &Client, transport: &Transport) -> Result<Connection> {
    let mut builder = GoogleCloudStorageBuilder::from_env()
        .with_bucket_name(bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());
    // Google's own clients send an emulator no credentials.
    if let Some(host) = variable("STORAGE_EMULATOR_HOST") {
        let url = if host.contains("://") { host } else { format!("http://{host}") };
        builder = builder.with_base_url(url.trim_end_matches('/')).with_skip_signature(true);
    }
    if let Some(endpoint) = builder.get_config_value(&GoogleConfigKey::BaseUrl) {
        check_endpoint(&endpoint, "STORAGE_EMULATOR_HOST or GOOGLE_BASE_URL")?;
    }
    let build = |builder: GoogleCloudStorageBuilder| {
        builder.build().map_err(|error| no_credentials(failure(error).error))
    };
    let store = build(builder.clone())?;
    let is_signed =
        builder.get_config_value(&GoogleConfigKey::SkipSignature).is_none_or(|skip| skip == "false");
    let lacks_credentials = is_signed && !transport.has_credentials(client, &**store.credentials())?;
    Ok(Connection {
        service: Arc::new(if lacks_credentials { build(builder.with_skip_signature(true))? } else { store }),
        exclusive: None,
        container: None,
        region: None,
        lacks_credentials: lacks_credentials
            .then_some("GOOGLE_APPLICATION_CREDENTIALS, gcloud's default login or the machine's account"),
    })
}
