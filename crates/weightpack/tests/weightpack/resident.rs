//! Tensors that stay compressed.

use std::sync::Arc;

use half::bf16;
use weightpack::cuda::Gpu;
use weightpack::cuda::rans::{Bundle, Decoder, Multiplier, Prefetcher, Product};
use weightpack::resident::{GpuPacker, Home, Packed, ResidentStore};
use weightpack::{Codec, Options};
use weightpack_testkit::gpu::{on_gpu, on_mock};
use weightpack_testkit::samples::{BF16, KINDS, Rng, safetensors};

use crate::support::{assert_says, load_bytes, model, one_tensor, open, oracle, pack, pack_with};

fn packed(bytes: &[u8]) -> Packed {
    Packed::from_bytes(bytes, 2, &Options::new()).unwrap()
}

fn unpacked(tensor: &Packed) -> Vec<u8> {
    let mut bytes = vec![0; tensor.byte_len()];
    Packed::decode([(tensor, &mut bytes[..])], &Options::new()).unwrap();
    bytes
}

fn bundle(decoder: &Decoder, tensors: &[Packed], home: Home) -> Arc<Bundle> {
    Bundle::new(decoder, &Packed::for_bundle(tensors).unwrap(), home).unwrap().into()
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
            let store = ResidentStore::load(&gpu, checkpoint.tensors(), home, &options).unwrap();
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
        let (both, stream) = (bundle(&Decoder::new(&gpu).unwrap(), &held, Home::Host), gpu.default_stream());
        let buffers = [(); 2].map(|()| gpu.allocate(both.decoded_len()).unwrap());
        let mut prefetcher =
            Prefetcher::new(buffers.each_ref().map(|all| all.slice(..)), both.stored_len()).unwrap();
        let lane = prefetcher.acquire(&both, None, &stream).unwrap();
        assert!(buffers[lane].to_vec().unwrap() == wanted.concat());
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
        let needed = Bundle::measure(&Packed::for_bundle([&tensor]).unwrap()).to_string();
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
fn a_buffer_is_not_refilled_under_its_readers_whatever_was_predicted() {
    on_gpu(|| {
        let gpu = Gpu::open(0).unwrap();
        let (decoder, stream, mut rng) = (Decoder::new(&gpu).unwrap(), gpu.new_stream().unwrap(), Rng(1));
        let data: Vec<_> =
            (0..4).map(|seed| [BF16.values(1100, seed), BF16.values(3000, 9 + seed)]).collect();
        let bundles: Vec<_> = (data.iter().zip([Home::Gpu, Home::Host, Home::Host, Home::Gpu]))
            .map(|(pair, home)| bundle(&decoder, &pair.each_ref().map(|bytes| packed(bytes)), home))
            .collect();
        let buffers = [(); 2].map(|()| gpu.allocate(bundles[0].decoded_len()).unwrap());
        let staging_len = bundles.iter().map(|bundle| bundle.stored_len()).max().unwrap();
        let mut prefetcher =
            Prefetcher::new(buffers.each_ref().map(|all| all.slice(..)), staging_len).unwrap();
        let (seen, mut order) = (gpu.allocate_many(&[6000; 40]).unwrap(), Vec::new());
        for copy in &seen {
            let number = rng.below(4);
            let lane = prefetcher.acquire(&bundles[number], bundles.get(rng.below(5)), &stream).unwrap();
            stream
                .copy(buffers[lane].slice(bundles[number].places().nth(1).unwrap()), copy.slice(..))
                .unwrap();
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

#[test]
fn a_fused_product_is_the_exact_one_rounded() {
    on_gpu(|| {
        let (gpu, mut rng) = (Gpu::open(0).unwrap(), Rng(2));
        let (decoder, multiplier) = (Decoder::new(&gpu).unwrap(), Multiplier::new(&gpu).unwrap());
        for (height, width, count) in [(100, 256, 1), (44, 768, 2), (4, 11008, 3), (36, 4096, 4)] {
            let mut matrix = BF16.values(height * width, 1);
            // Values that the sample misses become patches.
            for value in [900.0, -3e-20, -700.0, 1e-25, 500.0] {
                matrix[2 * rng.below(height * width)..][..2]
                    .copy_from_slice(&bf16::from_f32(value).to_le_bytes());
            }
            let held = bundle(&decoder, &[packed(&[0; 100]), packed(&matrix)], Home::Gpu);
            assert_eq!(
                [(0, 256), (1, 128)].map(|(n, width)| Multiplier::scratch_len(&held, n, width)),
                [None; 2]
            );
            let scratch = gpu.allocate(count * Multiplier::scratch_len(&held, 1, width).unwrap()).unwrap();
            let (vectors, bias) = (BF16.values(count * width, 2), BF16.values(height, 3));
            let [on_gpu, bias_on_gpu] = [&vectors, &bias].map(|bytes| gpu.upload(bytes).unwrap());
            let (out, has_bias) = (gpu.upload(&vec![0xff; 2 * count * height]).unwrap(), count % 2 == 0);
            let product = Product {
                width,
                vectors: on_gpu.slice(..),
                bias: has_bias.then(|| bias_on_gpu.slice(..)),
                scratch: scratch.slice(..),
                out: out.slice(..),
            };
            multiplier.multiply(&held, 1, product, &gpu.default_stream()).unwrap();
            let [matrix, vectors, bias] = [matrix, vectors, bias].map(|bytes| numbers(&bytes));
            for (index, found) in numbers(&out.to_vec().unwrap()).into_iter().enumerate() {
                let (vector, row) = (&vectors[index / height * width..][..width], index % height);
                let sum: f64 = vector.iter().zip(&matrix[row * width..]).map(|(a, b)| a * b).sum();
                let wanted = sum + if has_bias { bias[row] } else { 0.0 };
                assert!((found - wanted).abs() <= wanted.abs() / 256.0 + 1e-6, "{found} is not {wanted}");
            }
        }
    });
}
