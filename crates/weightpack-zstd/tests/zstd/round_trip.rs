//! Seeded properties, in both directions against libzstd.

use proptest::prelude::*;

use weightpack_zstd::{CompressOptions, DecompressOptions};
use zstd::zstd_safe::CParameter;

use crate::support::{assert_decodes, assert_round_trip, config, sample, sizes};

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn libzstd_reads_our_frames(
        seed: u64, len in sizes(20), level in -7..=12, window_log in prop::option::of(10..24u32), flags: [bool; 3],
    ) {
        let mut options = CompressOptions::new(level).checksum(flags[0]).declare_size(flags[1]).long_matches(flags[2]);
        if let Some(log) = window_log {
            options = options.window_log(log);
        }
        assert_round_trip(&options, &sample(seed, len));
    }

    #[test]
    fn we_read_libzstd_frames(seed: u64, len in sizes(20), level in -7..=19, window_log in 10..24u32, flags: [bool; 2]) {
        let data = sample(seed, len);
        let mut peer = zstd::bulk::Compressor::new(level).unwrap();
        peer.set_parameter(CParameter::WindowLog(window_log)).unwrap();
        peer.set_parameter(CParameter::ChecksumFlag(flags[0])).unwrap();
        peer.set_parameter(CParameter::ContentSizeFlag(flags[1])).unwrap();
        assert_decodes(&peer.compress(&data).unwrap(), &DecompressOptions::new(), &data);
    }
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn libzstd_reads_our_optimal_frames(
        seed: u64, len in sizes(18), level in 13..=22, window_log in prop::option::of(10..24u32), long_matches: bool,
    ) {
        let mut options = CompressOptions::new(level).long_matches(long_matches);
        if let Some(log) = window_log {
            options = options.window_log(log);
        }
        assert_round_trip(&options, &sample(seed, len));
    }
}
