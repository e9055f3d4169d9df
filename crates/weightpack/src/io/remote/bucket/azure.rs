//! Connecting to a container of Azure Blob Storage.

use std::collections::HashMap;
use std::sync::Arc;

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};

use super::azure_blocks::Container;
use super::transport::{Transport, failure, no_credentials};
use super::{Connection, check_endpoint, no_retries};
use crate::io::remote::client::Client;
use crate::io::remote::variable;
use crate::{Error, Result};

pub(super) fn connect(container: &str, client: &Client, transport: &Transport) -> Result<Connection> {
    let builder = with_variables_of_az(MicrosoftAzureBuilder::from_env())
        .with_container_name(container)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());
    let is_set = |key| builder.get_config_value(&key).is_some_and(|value| value != "false");
    if !is_set(AzureConfigKey::AccountName) && !is_set(AzureConfigKey::UseEmulator) {
        let cause =
            "it is az://container/key, and needs AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING";
        return Err(Error::bad_address(cause));
    }
    if let Some(endpoint) = builder.get_config_value(&AzureConfigKey::Endpoint) {
        check_endpoint(&endpoint, "AZURE_STORAGE_ENDPOINT, or the connection string's BlobEndpoint,")?;
    }
    let build = |builder: MicrosoftAzureBuilder| {
        builder.build().map_err(|error| no_credentials(failure(error).error))
    };
    let mut store = build(builder.clone())?;
    let mut lacks_credentials = false;
    if !is_set(AzureConfigKey::SkipSignature) && !transport.has_credentials(client, &**store.credentials())? {
        // Azure's own clients try the login of its command last.
        store = build(builder.clone().with_use_azure_cli(true))?;
        lacks_credentials = !transport.has_credentials(client, &**store.credentials())?;
    }
    let is_anonymous = lacks_credentials || is_set(AzureConfigKey::SkipSignature);
    let account = builder.get_config_value(&AzureConfigKey::AccountName).unwrap_or("devstoreaccount1".into());
    // The address is the one that the store has chosen, which it does not tell.
    let service = match builder.get_config_value(&AzureConfigKey::Endpoint) {
        _ if is_set(AzureConfigKey::UseEmulator) => {
            let emulator = variable("AZURITE_BLOB_STORAGE_URL").unwrap_or("http://127.0.0.1:10000".into());
            format!("{}/{account}", emulator.trim_end_matches('/'))
        }
        Some(endpoint) => endpoint,
        None if is_set(AzureConfigKey::UseFabricEndpoint) => {
            format!("https://{account}.blob.fabric.microsoft.com")
        }
        None => format!("https://{account}.blob.core.windows.net"),
    };
    check_endpoint(&service, "the account's endpoint")?;
    let url = format!("{}/{container}", service.trim_end_matches('/')).parse().map_err(Error::bad_address)?;
    let credentials = (!is_anonymous).then(|| store.credentials().clone());
    Ok(Connection {
        container: Some(Container { url, account, credentials }),
        service: Arc::new(if lacks_credentials { build(builder.with_skip_signature(true))? } else { store }),
        exclusive: None,
        region: None,
        lacks_credentials: lacks_credentials
            .then_some("the AZURE_* variables, the machine's identity or `az login`"),
    })
}

/// Adds the variables of the `az` command, for which `object_store` has other names.
fn with_variables_of_az(mut builder: MicrosoftAzureBuilder) -> MicrosoftAzureBuilder {
    let text = variable("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let fields: HashMap<_, _> = (text.split(';').filter_map(|field| field.split_once('=')))
        .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned()))
        .collect();
    let field = |name: &str| fields.get(name).cloned();
    let from_suffix = || Some(format!("https://{}.blob.{}", field("accountname")?, field("endpointsuffix")?));
    let endpoint = field("blobendpoint").or_else(from_suffix);
    // A string with a shared access signature names the account only in its endpoint.
    let in_endpoint = || Some(endpoint.as_ref()?.split_once("://")?.1.split('.').next()?.to_owned());
    let account = field("accountname").or_else(in_endpoint).or_else(|| variable("AZURE_STORAGE_ACCOUNT"));
    for (key, value) in [
        (AzureConfigKey::AccountName, account),
        (AzureConfigKey::AccessKey, field("accountkey").or_else(|| variable("AZURE_STORAGE_KEY"))),
        (AzureConfigKey::SasKey, field("sharedaccesssignature")),
        (AzureConfigKey::UseEmulator, field("usedevelopmentstorage")),
        (AzureConfigKey::Endpoint, endpoint),
    ] {
        if let Some(value) = value {
            builder = builder.with_config(key, value);
        }
    }
    builder
}
