use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, ReadOptions, V3_DTYPE};

use crate::support::{assert_error, assert_refused, envelope};
use crate::v3::v3a;

fn file(json: &str, data_len: usize) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes()[..], json.as_bytes(), &vec![0; data_len]].concat()
}

#[test]
fn a_model_is_listed_and_read() {
    let stream = envelope(&v3a());
    let tensors = [
        ("z \"\u{e9}\"", V3_DTYPE, &[1, 3, 4][..], stream.len()),
        ("steps", "I64", &[], 8),
        ("misshapen", V3_DTYPE, &[2, 6], stream.len()),
    ];
    let (mut members, mut end) = (serde_json::json!({}), 0);
    for (name, dtype, shape, len) in tensors {
        members[name] =
            serde_json::json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + len] });
        end += len;
    }
    let header = file(&members.to_string(), 0);
    let model = [&header[..], &stream, &[7; 8], &stream].concat();
    assert!(hct::is_hct(&header));
    assert_refused(&model, InvalidArgument, "model file");

    let entries = hct::entries(&header, model.len()).unwrap().unwrap();
    let listed = entries.iter().map(|entry| (&*entry.name, &*entry.dtype, &*entry.shape, entry.range.len()));
    assert_eq!(listed.collect::<Vec<_>>(), tensors);
    let read = |i: usize| entries[i].parse(&model[entries[i].range.clone()], &ReadOptions::new());
    assert_eq!(read(0).unwrap().shape(), [1, 3, 4]);
    assert_error(read(1), Unsupported, "\"I64\"");
    assert_error(read(2), WrongShape, "tensor \"misshapen\"");
    assert_eq!(hct::entries(&stream, stream.len()), Ok(None));
}

#[test]
fn an_ordinary_checkpoint_is_not_hct() {
    let json =
        r#"{"__metadata__":{"dtype":"hct_v3"},"hct_v3":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    assert!(!hct::is_hct(&file(json, 1)));
}

#[test]
fn bad_headers_are_named() {
    let at =
        |offsets: &str| format!(r#"{{"w":{{"dtype":"hct_v3","shape":[4],"data_offsets":[{offsets}]}}}}"#);
    for (model, kind, words) in [
        (file(&at("0,9"), 8), Truncated, "cut short"),
        (file(&at("0,18446744073709551615"), 8), Truncated, "cut short"),
        (file(&at("0,7"), 8), Corrupt, "1 bytes follow"),
        (file(&at("4,2"), 8), Corrupt, "tensor \"w\""),
        (file(&at("0,-1"), 8), Corrupt, "tensor \"w\""),
        (file("{\"w\":", 0), Corrupt, "header is damaged"),
        (file(&at("0,8"), 8)[..20].to_vec(), Truncated, "cut short"),
    ] {
        assert_error(hct::entries(&model, model.len()), kind, words);
    }
}
