//! What counts as a URL, how one is shown, and the typed fields of errors. Nothing is contacted.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use weightpack::{Address, Checkpoint, Error, ErrorKind, Hint, Options, Output};

use crate::support::*;

#[test]
fn no_spelling_shows_a_secret() {
    for (given, shown) in [
        ("https://me:SECRET@host/m?sig=SECRET#SECRET", "https://host/m"),
        (" \tHTTP://SECRET@host:80/m?SECRET\n", "http://host:80/m"),
        ("https:/me:SECRET@host/m?sig=SECRET", "https://host/m"),
        ("https:\\\\me:SECRET@host\\m", "https://host\\m"),
        ("https://me:SE/CRET@host/m", "https://***@host/m"),
        ("https://me:123/SECRET@host/m", "https://***@host/m"),
        ("https://me:SE@CR/ET@host/m", "https://***@host/m"),
        ("https://me:SE#CRET@host/m", "https://***"),
        ("https://me:SECRET@host/m?to=a@SECRET", "https://***"),
        ("https://host/m;jsessionid=SECRET", "https://host/m"),
        ("https://host/m%3Fsig%3DSECRET", "https://host/m"),
        ("git+ssh://me:SECRET@host/m?SECRET", "git+ssh://host/m"),
        ("s3://KEY:SE/CRET@bucket/m", "s3://***@bucket/m"),
        ("s3://bucket/m?X-Amz-Signature=SECRET", "s3://bucket/m"),
        ("hf://me:SECRET@o/m?token=SECRET", "hf://o/m"),
        ("<https://me:SECRET@host/m?SECRET>", "<https://host/m"),
        ("--base=https://me:SECRET@host/m", "--base=https://host/m"),
        ("zip::https://me:SECRET@host/m", "zip::https://host/m"),
        ("/work/https:/me:SECRET@host/m?sig=SECRET", "/work/https:/host/m"),
        ("https//me:SECRET@host/m?SECRET", "https//host/m"),
        ("//me:SECRET@host/m", "//host/m"),
        ("me:SECRET@host/m", "host/m"),
        ("host/m?sig=SECRET", "host/m"),
    ] {
        let address = Address::new(given);
        assert_eq!(address.to_string(), shown);
        let named = Error::new(ErrorKind::Corrupt, "").in_file(given);
        // A store takes outputs, and would be contacted.
        let as_output =
            (!given.starts_with("s3:")).then(|| Output::create(given, &Options::new()).unwrap_err());
        let as_output = as_output.map(|error| format!("{error} {error:?}"));
        let as_name = Checkpoint::from_source(given, one_tensor(4, 1)).unwrap();
        let text = format!("{address:?} {named} {named:?} {as_output:?} {as_name:?}");
        assert!(!text.contains("CRET"), "{text}");
    }
    for given in
        ["host/m?sig=SECRET", "gs://me:SECRET@bucket/m", "s3://KEY:SECRET@bucket/m", "hf://me:SECRET@o/m"]
    {
        let error = Checkpoint::open(given).unwrap_err();
        assert!(!format!("{error} {error:?}").contains("CRET"), "{error}");
    }
}

#[test]
fn what_holds_no_secret_is_shown_as_it_is() {
    for (given, is_remote, file_name) in [
        ("hf://o/m@v1", true, "m"),
        ("hf://o/m@refs/pr/1", true, "m"),
        ("hf://o/m@refs/pr/1/a@b.gguf", true, "a@b.gguf"),
        ("s3://bucket/step=1/why?.pt", true, "why?.pt"),
        ("https://example.com:8443/@scope/m.wpk", true, "m.wpk"),
        ("absent/model@v1/m", false, "m"),
        ("12:30/m", false, "m"),
    ] {
        let address = Address::new(given);
        assert_eq!((address.to_string(), address.is_remote()), (given.to_owned(), is_remote));
        assert_eq!(address.file_name().unwrap(), std::path::Path::new(file_name));
    }
}

#[test]
#[cfg(unix)]
fn a_real_file_may_be_named_like_a_url() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("m.safetensors?download=true");
    let archive = folder.path().join("m.safetensors?download=true.wpk");
    fs::write(&source, one_tensor(100, 1)).unwrap();
    weightpack::compress(&source, &archive, &Options::new()).unwrap();
    assert_eq!(Checkpoint::open(&archive).unwrap().tensors()[0].file(), archive);
}

#[test]
fn errors_carry_the_systems_code_and_a_hint() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    let absent = Checkpoint::open(&path).unwrap_err();
    assert_eq!(absent.os_error(), File::open(&path).unwrap_err().raw_os_error());
    fs::write(&path, "").unwrap();
    let taken = Output::create(&path, &Options::new()).unwrap_err();
    assert_eq!((taken.hint(), taken.os_error()), (Some(&Hint::Overwrite), None));
    assert!(!taken.to_string().contains("force"), "{taken}");
}

#[test]
fn an_open_file_that_is_written_to_fails_its_load() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m");
    fs::write(&path, one_tensor(1000, 1)).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(10)).unwrap();
    let checkpoint = Checkpoint::from_source("m", file).unwrap();
    load_all(None, &checkpoint).unwrap();
    fs::write(&path, one_tensor(1000, 2)).unwrap();
    assert_says(load_all(None, &checkpoint), &["changed while being read"]);
}
