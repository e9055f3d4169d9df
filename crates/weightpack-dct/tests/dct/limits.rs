//! Small files that ask for much.

use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, ReadOptions, WriteOptions};

use crate::hctn::Hctn;
use crate::htns;
use crate::support::{assert_error, assert_refused, envelope, noise, u32s, zstd};

/// A Zstandard frame that holds the start of a V3-A stream of zeros, and is cut there. Only a refusal that comes
/// from the header alone can name anything but the cut.
fn start_of_zeros(rows: usize, cols: usize) -> Vec<u8> {
    let fields =
        u32s(&[24 + (rows * cols).div_ceil(8), u32::from_le_bytes(*b"3TCH") as usize, cols, rows, 0, 0, 0]);
    let start = [&[1, 0][..], &[0; 12], &fields].concat();
    [&[0x28, 0xb5, 0x2f, 0xfd, 0, 0x38], &u32s(&[start.len() << 3])[..3], &start].concat()
}

#[test]
fn a_wrapped_stream_is_held_to_the_limits_before_it_is_unwrapped() {
    let within = |file: &[u8], count| hct::parse(file, &ReadOptions::new().max_values(count)).map(drop);
    assert_error(within(&start_of_zeros(1 << 15, 1 << 15), 1 << 30), Truncated, "cut short");
    assert_error(within(&start_of_zeros(1 << 15, 1 << 15), (1 << 30) - 1), TooLarge, "limit is 1073741823");
    assert_refused(&start_of_zeros(1 << 16, 1 << 16), TooLarge, "limit is 4294967295");
    assert_refused(&start_of_zeros(1, 1 << 29), Truncated, "cut short");
    assert_refused(&start_of_zeros(1, (1 << 29) + 1), TooLarge, "side over the limit of 536870912");
    assert_refused(&start_of_zeros((1 << 29) + 1, 2), TooLarge, "side over the limit of 536870912");
}

#[test]
fn hctn_htns_and_the_writer_are_held_to_the_limits() {
    let fragments = htns::fragments(&noise(12, 1), 2);
    for file in [Hctn::new(&[3, 4]).build(), htns::build(0, 3, &[3, 4], &fragments, true)] {
        assert!(hct::parse(&file, &ReadOptions::new().max_values(12)).is_ok());
        assert_error(hct::parse(&file, &ReadOptions::new().max_values(11)), TooLarge, "limit is 11");
    }
    assert_refused(&htns::build(0, 3, &[1 << 30], &fragments, true), TooLarge, "side over the limit");
    assert_error(hct::encode(&[], &[1 << 30], &WriteOptions::new(0.5)), TooLarge, "side over the limit");
}

#[test]
fn v3b_fragments_cannot_multiply_a_shape_without_end() {
    let read = |len: usize, kept: usize, fragments: usize| {
        let layer = [u32s(&[kept]), vec![255; kept / 8], vec![0; (len - kept) / 8 + 2 * kept]].concat();
        let options = ReadOptions::new().shape(&[len]).max_values(len);
        hct::parse(&zstd(&envelope(&vec![layer; fragments])), &options).map(|tensor| tensor.fragments())
    };
    assert_eq!([read(1 << 14, 8, 256), read(1 << 17, 1 << 17, 8)], [Ok(256), Ok(8)]);
    assert_error(read(1 << 14, 8, 257), TooLarge, "257 fragments, over the limit of 256");
    assert_error(read(1 << 17, 1 << 17, 9), Corrupt, "more than the header allows");
}

#[test]
fn a_model_header_over_the_limit_is_refused_unread() {
    let start = [&100_000_001u64.to_le_bytes()[..], b"{"].concat();
    assert_error(hct::entries(&start, 1 << 30), TooLarge, "over 100000000 bytes");
}
