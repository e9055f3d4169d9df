//! Checking what a load would read, and reading a file's content as plain bytes.

use weightpack::{ErrorKind, Options, Tensor, check_stored};
use weightpack_testkit::samples::{BF16, safetensors};

use crate::support::*;

#[test]
fn a_check_fails_for_the_damaged_tensor_only() {
    let [first, second] = [1, 2].map(|seed| BF16.values(200_000, seed));
    let mut archive =
        pack(&safetensors(&[("a", "BF16", &[200_000], &first), ("b", "BF16", &[200_000], &second)]));
    let in_second = archive.len() * 3 / 4;
    archive[in_second] ^= 1;
    let checkpoint = open(archive);
    check_stored([checkpoint.tensor("a").unwrap()], &Options::new()).unwrap();
    assert_says(check_stored(checkpoint.tensors(), &Options::new()), &["tensor \"b\"", "checksum"]);
}

#[test]
fn a_check_finds_a_base_that_differs_in_the_middle() {
    let source = one_tensor(1_500_000, 1);
    let over = |base: &[u8]| Options::new().base(open(base.to_vec()));
    let checkpoint = open(pack_with(&source, &over(&source)));
    check_stored(checkpoint.tensors(), &over(&source)).unwrap();
    let mut other = source;
    other[1_500_000] ^= 1;
    assert_eq!(check_stored(checkpoint.tensors(), &over(&other)).unwrap_err().kind(), ErrorKind::WrongBase);
}

#[test]
fn a_check_decodes_a_zstandard_file_to_its_end() {
    let mut file = weightpack_zstd::compress(&one_tensor(200_000, 1), 1);
    check_stored(open(file.clone()).tensors(), &Options::new()).unwrap();
    file.truncate(file.len() - 10);
    assert_eq!(check_stored(open(file).tensors(), &Options::new()).unwrap_err().kind(), ErrorKind::Truncated);
}

#[test]
fn any_range_of_any_packed_file_loads() {
    let source = BF16.values(400_000, 1);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("anything.wpk");
    std::fs::write(&path, pack(&source)).unwrap();
    let range = Tensor::whole_file(path).unwrap().rows(7..600_001).unwrap();
    assert!(load_bytes(None, &[range]).unwrap()[0] == source[7..600_001]);
}
