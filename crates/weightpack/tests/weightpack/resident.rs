//! Tensors that stay compressed.

use half::bf16;
use weightpack::cuda::Gpu;
use weightpack::resident::{
    GpuPacker, Home, Layout, Packed, Placer, Prefetcher, Product, ResidentGroup, ResidentStore,
};
use weightpack::{Codec, Dtype, Options};
use weightpack_testkit::gpu::{is_real, on_gpu, on_mock};
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng, safetensors};

use crate::support::{assert_says, load_bytes, model, one_tensor, open, oracle, pack, pack_with};

fn packed(bytes: &[u8]) -> Packed {
    Packed::from_bytes(bytes, 2, &Options::new()).unwrap()
}

fn unpacked(tensor: &Packed) -> Vec<u8> {
    let mut bytes = vec![0; tensor.byte_len()];
    Packed::decode([(tensor, &mut bytes[..])], &Options::new()).unwrap();
    bytes
}

fn group(gpu: &Gpu, tensors: &[Packed], home: Home) -> ResidentGroup {
    Placer::new(gpu).unwrap().place(&Vec::from_iter(tensors), home, &mut |len| gpu.allocate(len)).unwrap()
}

#[test]
fn tensors_of_any_archive_are_held_compressed() {
    let (source, options) = (model(), Options::new());
    let wanted = oracle(&source);
    for file in [
        pack(&source),
        pack_with(&source, &Options::new().best(true)),
        pack_with(&source, &Options::new().codec(Codec::Lz4)),
        source,
    ] {
        for tensor in open(file).tensors() {
            let held = Packed::from_tensor(tensor, &options).unwrap();
            assert!(unpacked(&held) == wanted[tensor.name()].2, "{tensor:?}");
            assert_eq!((held.dtype(), held.shape()), (tensor.dtype(), tensor.shape()));
            assert!(tensor.name() != "large" || held.stored_len() < tensor.byte_len() * 7 / 10);
        }
    }
}

#[test]
fn a_store_decodes_by_name_to_any_address() {
    on_gpu(|| {
        let (gpu, source) = (Gpu::open(0).unwrap(), model());
        let (wanted, checkpoint) = (oracle(&source), open(pack(&source)));
        for (home, skew) in [(Home::Gpu, 4), (Home::Host, 1)] {
            let tensors = checkpoint.tensors().iter().filter(|tensor| tensor.name() != "twin");
            let store = ResidentStore::load(&gpu, tensors, home, &Options::new()).unwrap();
            assert_eq!(store.names().count(), wanted.len() - 1);
            for name in store.names() {
                let len = store.byte_len(name).unwrap();
                let out = gpu.upload(&vec![7; skew + len + 3]).unwrap();
                store.decode(name, out.slice(skew..skew + len), &gpu.default_stream()).unwrap();
                assert!(
                    out.to_vec().unwrap() == [&vec![7; skew][..], &wanted[name].2, &[7; 3]].concat(),
                    "{name}"
                );
            }
            let out = gpu.allocate(10).unwrap();
            assert_says(store.decode("twin", out.slice(..), &gpu.default_stream()), &["twin", "no such"]);
            assert_says(
                store.decode("large", out.slice(..), &gpu.default_stream()),
                &["large", "1400000", "10"],
            );
        }
    });
}

#[test]
fn lossy_tensors_stay_small() {
    on_gpu(|| {
        let (gpu, options) = (Gpu::open(0).unwrap(), Options::new());
        let data = [1, 2].map(|seed| BF16.values(600 * 512, seed));
        let source =
            safetensors(&[("a", "BF16", &[600, 512], &data[0]), ("b", "BF16", &[512, 600], &data[1])]);
        let checkpoint = open(pack_with(&source, &Options::new().bits(4.0)));
        let wanted = load_bytes(None, checkpoint.tensors()).unwrap();
        let out = gpu.allocate(data[0].len() + 4).unwrap();
        for home in [Home::Gpu, Home::Host] {
            let store =
                ResidentStore::load_as(&gpu, checkpoint.tensors(), Layout::Tiles, home, &options).unwrap();
            assert!(store.stored_len() < source.len() * 3 / 10);
            store.decode("b", out.slice(4..), &gpu.default_stream()).unwrap();
            assert!(out.slice(4..).to_vec().unwrap() == wanted[1]);
            assert_says(store.decode("b", out.slice(2..out.len() - 2), &gpu.default_stream()), &["aligned"]);
        }
        let held: Vec<_> = checkpoint
            .tensors()
            .iter()
            .map(|tensor| Packed::from_tensor(tensor, &options).unwrap())
            .collect();
        assert!(unpacked(&held[0]) == wanted[0]);
        let both = group(&gpu, &held, Home::Host);
        let mut prefetcher = Prefetcher::new(&[&both], &mut |len| gpu.allocate(len)).unwrap();
        let buffer = prefetcher.acquire(0, &gpu.default_stream()).unwrap();
        assert!(prefetcher.buffer(buffer).to_vec().unwrap() == wanted.concat());
    });
}

#[test]
fn damage_is_found_while_loading() {
    let mut file = pack(&one_tensor(300_000, 1));
    file[200_000] ^= 4;
    assert_says(
        Packed::from_tensor(&open(file).tensors()[0], &Options::new()),
        &["model.wpk", "\"w\"", "checksum"],
    );
}

#[test]
fn too_little_memory_says_how_much_is_needed() {
    on_mock(&[("MOCK_CUDA_MEMORY", "100000")], || {
        let (gpu, tensor) = (Gpu::open(0).unwrap(), packed(&BF16.values(100_000, 1)));
        let needed = Placer::rans_len(&[&tensor]).unwrap().to_string();
        let store = |home| ResidentStore::new(&gpu, [("w".into(), tensor.clone())], home);
        assert_says(store(Home::Gpu), &[&needed, "100000 are free"]);
        assert_eq!(store(Home::Host).unwrap().stored_len().to_string(), needed);
    });
}

#[test]
fn the_gpu_packs_what_it_can_and_the_cpu_the_rest() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let packer = GpuPacker::new(&gpu).unwrap();
        for (kind, count, skew) in [(&BF16, 131_072 + 5, 0), (&BF16, 5000, 2), (&KINDS[12], 3000, 0)] {
            let data = kind.values(count, 1);
            let source = gpu.upload(&[&vec![0; skew], &data[..]].concat()).unwrap();
            let held =
                packer.pack(source.slice(skew..), kind.1, &gpu.default_stream(), &Options::new()).unwrap();
            assert!(unpacked(&held) == data && held.stored_len() < data.len(), "{count} of {}", kind.0);
        }
    });
}

#[test]
fn payloads_stay_on_the_gpu_until_they_are_placed_and_can_be_fetched_from_any_home() {
    on_gpu(|| {
        const CHUNK: usize = 256 << 10;
        let gpu = Gpu::open(0).unwrap();
        let (packer, stream) = (GpuPacker::new(&gpu).unwrap(), gpu.default_stream());
        // The kernel declines the noise and the short tail. The outliers become patches.
        let mut first = BF16.values(CHUNK / 2, 1);
        first.chunks_mut(1000).for_each(|values| values[1] = 0x7f);
        let mixed = [first, NOISE.values(CHUNK / NOISE.1, 2), BF16.values(CHUNK / 2 + 5, 3)].concat();
        let data = [BF16.values(3000, 4), mixed];
        let tensors = data.each_ref().map(|bytes| {
            packer.pack_on_gpu(gpu.upload(bytes).unwrap().slice(..), 2, &stream, &Options::new()).unwrap()
        });
        assert_eq!(tensors[0].len_on_gpu(), tensors[0].stored_len());
        assert!((CHUNK..2 * CHUNK * 3 / 4).contains(&tensors[1].len_on_gpu()));
        assert_eq!(tensors[1].to_host().unwrap().len_on_gpu(), 0);
        assert!(unpacked(&tensors[1]) == data[1]);
        for home in [Home::Gpu, Home::Host] {
            for (placed, wanted) in group(&gpu, &tensors, home).tensors().iter().zip(&data) {
                let out = gpu.allocate(wanted.len()).unwrap();
                placed.decode(out.slice(..), &stream).unwrap();
                assert!(out.to_vec().unwrap() == *wanted, "{home:?}");
                assert!(unpacked(&placed.to_packed().unwrap()) == *wanted, "{home:?}");
            }
        }
    });
}

#[test]
fn a_buffer_is_not_refilled_under_its_readers_whatever_was_predicted() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let stream = gpu.new_stream().unwrap();
        let mut rng = Rng(1);
        let data: Vec<_> =
            (0..4).map(|seed| [BF16.values(1100, seed), BF16.values(3000, 9 + seed)]).collect();
        let groups: Vec<_> = (data.iter().zip([Home::Gpu, Home::Host, Home::Host, Home::Gpu]))
            .map(|(pair, home)| group(&gpu, &pair.each_ref().map(|bytes| packed(bytes)), home))
            .collect();
        let mut prefetcher = Prefetcher::new(&Vec::from_iter(&groups), &mut |len| gpu.allocate(len)).unwrap();
        let seen = gpu.allocate_many(&[6000; 40]).unwrap();
        let mut order = Vec::new();
        for copy in &seen {
            let number = rng.below(4);
            let buffer = prefetcher.acquire(number, &stream).unwrap();
            let start = groups[number].offsets().nth(1).unwrap();
            stream.copy(prefetcher.buffer(buffer).slice(start..start + 6000), copy.slice(..)).unwrap();
            order.push(number);
        }
        // This runs the prefetches as early as they are allowed to.
        drop(prefetcher);
        stream.synchronize().unwrap();
        assert!(seen.iter().zip(order).all(|(copy, number)| copy.to_vec().unwrap() == data[number][1]));
    });
}

fn numbers(bytes: &[u8]) -> Vec<f64> {
    bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f64()).collect()
}

/// Runs a test on the real GPU, or else on a mock one that has tensor cores for bf16.
fn on_ampere(body: impl FnOnce()) {
    if is_real() { body() } else { on_mock(&[("MOCK_CUDA_MAJOR", "8")], body) }
}

#[test]
fn a_store_tiles_what_suits_and_multiplies_by_name() {
    on_ampere(|| {
        let gpu = Gpu::open(0).unwrap();
        let stream = gpu.default_stream();
        let (rows, columns, tokens) = (125, 190, 3);
        let matrix = BF16.values(rows * columns, 1);
        let source = safetensors(&[
            ("matrix", "BF16", &[rows as u64, columns as u64], &matrix),
            ("stack", "BF16", &[2, 64, 128], &BF16.values(2 * 64 * 128, 2)),
            ("noise", "BF16", &[64, 128], &NOISE.values(2 * 64 * 128, 3)),
            ("vector", "BF16", &[5000], &BF16.values(5000, 4)),
            ("halves", "F16", &[64, 128], &BF16.values(64 * 128, 5)),
        ]);
        let wanted = oracle(&source);
        let checkpoint = open(pack(&source));
        let (input, bias) = (BF16.values(tokens * columns, 6), BF16.values(rows, 7));
        let [input_on_gpu, bias_on_gpu] = [&input, &bias].map(|bytes| gpu.upload(bytes).unwrap());
        for home in [Home::Gpu, Home::Host] {
            let store =
                ResidentStore::load_as(&gpu, checkpoint.tensors(), Layout::Tiles, home, &Options::new())
                    .unwrap();
            for name in store.names() {
                let tensor = store.tensor(name).unwrap();
                assert_eq!(tensor.layout() == Layout::Tiles, ["matrix", "stack"].contains(&name), "{name}");
                assert_eq!((tensor.home(), tensor.shape()), (home, checkpoint.tensor(name).unwrap().shape()));
                let out = gpu.allocate(tensor.byte_len()).unwrap();
                store.decode(name, out.slice(..), &stream).unwrap();
                assert!(out.to_vec().unwrap() == wanted[name].2, "{name}");
            }

            let scratch_len = store.tensor("matrix").unwrap().scratch_len(input_on_gpu.slice(..)).unwrap();
            let scratch = gpu.allocate(scratch_len).unwrap();
            let out = gpu.allocate(2 * tokens * rows).unwrap();
            let product = Product {
                input: input_on_gpu.slice(..),
                bias: Some(bias_on_gpu.slice(..)),
                out: out.slice(..),
                scratch: scratch.slice(..),
            };
            store.multiply("matrix", product, &stream).unwrap();
            let [matrix, input, bias] = [&matrix, &input, &bias].map(|bytes| numbers(bytes));
            for (index, found) in numbers(&out.to_vec().unwrap()).into_iter().enumerate() {
                let (token, row) = (&input[index / rows * columns..][..columns], index % rows);
                let sum: f64 = token.iter().zip(&matrix[row * columns..]).map(|(a, b)| a * b).sum();
                let exact = sum + bias[row];
                assert!((found - exact).abs() <= exact.abs() / 256.0 + 1e-6, "{found} is not {exact}");
            }
            assert_says(store.multiply("noise", product, &stream), &["noise", "not in tiles"]);
            let cramped = Product { out: out.slice(2..), ..product };
            assert_says(
                store.multiply("matrix", cramped, &stream),
                &["matrix", "output has 748 bytes", "750"],
            );
        }
    });
}

#[test]
fn bytes_take_only_a_shape_of_their_size() {
    let vector = packed(&BF16.values(600, 1));
    assert_eq!((vector.dtype(), vector.shape()), (Dtype::U16, &[600][..]));
    assert_eq!(vector.clone().with_shape(Dtype::Bf16, &[20, 30]).unwrap().shape(), [20, 30]);
    assert_says(vector.with_shape(Dtype::F32, &[20, 30]), &["1200 bytes", "F32", "[20, 30]"]);
}
