use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, Content, Dtype, ReadOptions};

use crate::support::{assert_error, assert_refused, f16s, f32s, hash, noise, u32s, with_threads, zstd};

#[derive(Clone)]
pub struct Hctn {
    pub version: usize,
    pub codec: u8,
    pub dtype: u8,
    pub flags: u8,
    pub entry_len: usize,
    pub block_len: usize,
    pub shape: Vec<usize>,
    pub record: Vec<u8>,
    pub content: Vec<u8>,
}

impl Hctn {
    pub fn new(shape: &[usize]) -> Self {
        let (shape, content) = (shape.to_vec(), f32s(&noise(shape.iter().product(), 4)));
        Self {
            version: 2,
            codec: 0,
            dtype: 0,
            flags: 3,
            entry_len: 16,
            block_len: 20,
            shape,
            record: vec![],
            content,
        }
    }

    pub fn build(&self) -> Vec<u8> {
        let compress = if self.codec == 1 { zstd } else { lz4_flex::block::compress };
        let (mut index, mut data) = (Vec::new(), Vec::new());
        for block in self.content.chunks(self.block_len).map(compress) {
            index.extend(&[&u32s(&[data.len(), block.len()])[..], &hash(&block)].concat()[..self.entry_len]);
            data.extend(block);
        }
        let sizes =
            u32s(&[self.content.len(), 0, data.len(), 0, self.block_len, index.len() / self.entry_len]);
        let mut file =
            [b"HCTN", &u32s(&[self.version])[..], &[self.codec, self.dtype, self.flags, 0], &sizes].concat();
        file.push(self.shape.len() as u8);
        file.extend(self.shape.iter().take(3).flat_map(|&side| (side as u64).to_le_bytes()));
        file.resize(64, 0);
        if self.version == 2 {
            let checksum = hash(&file[..56]);
            file[56..].copy_from_slice(&checksum);
        }
        [file, self.record.clone(), index, data].concat()
    }

    fn decode(&self) -> Vec<f32> {
        hct::parse(&self.build(), &ReadOptions::new()).unwrap().decode().unwrap()
    }
}

#[test]
fn versions_codecs_and_ranks_give_the_stored_bytes() {
    for shape in [&[][..], &[0, 3], &[7], &[3, 4], &[2, 3, 4], &[2, 3, 4, 5], &[300, 300]] {
        for (version, flags, entry_len) in [(1, 0, 8), (2, 3, 16), (2, 1, 16), (2, 1, 8)] {
            for codec in [0, 1] {
                let block_len = if shape.contains(&300) { 4000 } else { 20 };
                let source = Hctn { version, flags, entry_len, codec, block_len, ..Hctn::new(shape) };
                let file = source.build();
                let tensor = with_threads(3, || hct::parse(&file, &ReadOptions::new())).unwrap();
                let Content::Plain(plain) = tensor.content() else { panic!("not plain") };
                assert_eq!((tensor.shape(), plain.dtype()), (shape, Dtype::F32));
                assert_eq!(plain.bytes(), source.content);
                assert_eq!(f32s(&tensor.decode().unwrap()), source.content);
            }
        }
    }
}

#[test]
fn a_fifth_dimension_must_be_given() {
    let file = Hctn::new(&[1, 2, 3, 4, 5]).build();
    let read = |shape: &[usize]| hct::parse(&file, &ReadOptions::new().shape(shape));
    assert_refused(&file, MissingShape, "3 of the tensor's 5");
    assert_eq!(read(&[1, 2, 3, 4, 5]).unwrap().shape(), [1, 2, 3, 4, 5]);
    assert_error(read(&[1, 2, 3, 4, 6]), WrongShape, "decoded size");
    assert_error(read(&[2, 1, 3, 4, 5]), WrongShape, "stored shape");
}

#[test]
fn every_dtype_widens_to_f32() {
    let pair = |dtype, content| Hctn { dtype, content, ..Hctn::new(&[2]) };
    assert_eq!(pair(1, f16s(&[1.5, -2.0])).decode(), [1.5, -2.0]);
    assert_eq!(pair(2, vec![0xc0, 0x3f, 0, 0xc0]).decode(), [1.5, -2.0]);
    assert_eq!(pair(3, vec![5, 0x80]).decode(), [5.0, -128.0]);
    let record = [&[4, 0][..], &f16s(&[0.5]), &[1, 0, 0, 0]].concat();
    assert_eq!(Hctn { flags: 7, record, ..pair(3, vec![5, 0x80]) }.decode(), [2.0, -64.5]);

    let content = [&f16s(&[0.5, 2.0])[..], &[0xf0; 16], &[0x09]].concat();
    let expected = [[-4.0, 3.5].repeat(16), vec![2.0]].concat();
    assert_eq!(Hctn { dtype: 4, content, ..Hctn::new(&[33]) }.decode(), expected);
}

#[test]
fn faults_are_named() {
    let good = || Hctn::new(&[3, 4]);
    let int4 =
        Hctn { dtype: 4, content: vec![0; 8], flags: 7, record: vec![1, 1, 0, 0, 0, 128, 0, 0], ..good() };
    for (source, kind, words) in [
        (Hctn { version: 3, ..good() }, Unsupported, "version 3"),
        (Hctn { codec: 2, ..good() }, Unsupported, "codec 2"),
        (Hctn { dtype: 5, ..good() }, Unsupported, "dtype 5"),
        (Hctn { flags: 11, ..good() }, Unsupported, "flags 0xb"),
        (int4, Unsupported, "groups of 128"),
        (Hctn { shape: vec![3, 5], ..good() }, WrongShape, "[3, 5]"),
        (Hctn { shape: vec![1 << 40, 1 << 40], ..good() }, TooLarge, "too large"),
    ] {
        assert_refused(&source.build(), kind, words);
    }
    let file = good().build();
    for (at, words) in [(40, "HCTN header"), (file.len() - 1, "block 2")] {
        let mut file = file.clone();
        file[at] ^= 1;
        assert_refused(&file, Checksum, words);
    }
}

#[test]
fn a_shape_too_large_for_its_blocks_is_refused() {
    for codec in [0, 1] {
        let source =
            Hctn { version: 1, flags: 0, entry_len: 8, block_len: 1 << 31, codec, ..Hctn::new(&[4]) };
        let mut file = source.build();
        file[12..16].copy_from_slice(&u32s(&[1 << 31]));
        file[37..41].copy_from_slice(&u32s(&[1 << 29]));
        assert_refused(&file, WrongShape, "too large for the");
    }
}
