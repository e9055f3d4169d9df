# Sourced before a Rust test program runs. No test may reach a cloud or its metadata service, so their addresses are
# port 0 of this machine, where nothing can listen.
# shellcheck shell=bash
export {GCE_METADATA_HOST,GCE_METADATA_IP,STORAGE_EMULATOR_HOST}=127.0.0.1:0
export {AWS_ENDPOINT_URL,AWS_EC2_METADATA_SERVICE_ENDPOINT,AZURE_STORAGE_ENDPOINT,IDENTITY_ENDPOINT}=http://127.0.0.1:0
