//! Forced writes, and folders that change while they are read.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use weightpack::{ErrorKind, Options, Output, Progress, compress};
use weightpack_testkit::samples::Rng;

use super::{INDEX, MANIFEST, Scratch, shard};
use crate::support::*;

/// Three models of the tensors `a`, `b` and `c`, each in other shards: `0` to `2`, and `0.wpk` to `2.wpk`.
fn layouts() -> Scratch {
    let scratch = Scratch::new();
    scratch.weights("0/model.safetensors", "abc", 0);
    scratch.sharded("1", &["ab", "c"], 1);
    scratch.sharded("2", &["a", "b", "c"], 2);
    for model in 0..3 {
        scratch.compress(&format!("{model}"), &format!("{model}.wpk")).unwrap();
    }
    scratch
}

/// Makes `out` this model, packed or plain.
fn rewrite(scratch: &Scratch, model: usize, is_packed: bool) {
    if is_packed {
        scratch.compress(&format!("{model}"), "out").unwrap();
    } else {
        scratch.decompress(&format!("{model}.wpk"), "out").unwrap();
    }
}

#[test]
fn a_forced_write_leaves_only_the_new_model_and_the_users_files() {
    let (scratch, mut rng) = (layouts(), Rng(1));
    scratch.write("out/notes.txt", "mine");
    scratch.write("out/optimizer.pt", "mine");
    for _ in 0..40 {
        let (model, is_packed) = (rng.below(3), rng.below(2) == 0);
        rewrite(&scratch, model, is_packed);
        let mut found = tree(&scratch.at("out"));
        found.retain(|_, bytes| bytes.as_deref() != Some(b"mine"));
        assert!(found == tree(&scratch.at(&format!("{model}{}", if is_packed { ".wpk" } else { "" }))));
        assert_eq!([scratch.read("out/notes.txt"), scratch.read("out/optimizer.pt")], [b"mine"; 2]);
        if is_packed && rng.below(2) == 0 {
            scratch.remove(&format!("out/{MANIFEST}"));
        }
    }
}

#[test]
fn other_weights_go_only_if_they_were_packed_with_the_old_model() {
    for rival in ["pytorch_model.bin", "model.fp16.safetensors", "adapter_model.safetensors"] {
        let scratch = layouts();
        scratch.weights(&format!("0/{rival}"), "a", 9);
        let before = tree(&scratch.at("0"));
        assert_says(scratch.decompress("1.wpk", "0"), &[rival, "in place of the new weights"]);
        assert!(tree(&scratch.at("0")) == before);
        rewrite(&scratch, 0, true);
        rewrite(&scratch, 1, true);
        assert!(tree(&scratch.at("out")) == tree(&scratch.at("1.wpk")));
    }
}

#[test]
fn the_settings_and_unindexed_shards_of_the_old_model_go_with_it() {
    for (kept, gone) in
        [("model.safetensors", "value_head.pt"), ("consolidated.00.pth", "consolidated.01.pth")]
    {
        let scratch = Scratch::new();
        for name in [kept, gone] {
            scratch.weights(&format!("old/{name}"), "a", 1);
        }
        for name in ["modules.json", "generation_config.json", "chat_template.jinja"] {
            scratch.write(&format!("old/{name}"), "{}");
        }
        scratch.weights(&format!("new/{kept}"), "a", 2);
        scratch.compress("old", "out").unwrap();
        for folder in ["out", "wanted"] {
            scratch.write(&format!("{folder}/results.json"), "mine");
            scratch.compress("new", folder).unwrap();
        }
        assert!(tree(&scratch.at("out")) == tree(&scratch.at("wanted")));
        assert_eq!(scratch.read("out/results.json"), b"mine");
    }
}

#[test]
fn one_checkpoint_of_a_run_does_not_remove_the_others() {
    let scratch = Scratch::new();
    scratch.weights("run/step-1.safetensors", "a", 1);
    scratch.weights("run/step-2.safetensors", "a", 2);
    scratch.compress("run", "out").unwrap();
    scratch.remove("run/step-1.safetensors");
    assert_says(scratch.compress("run", "out"), &["step-1.safetensors"]);
    assert_eq!(scratch.load("out/step-1.safetensors.wpk").unwrap(), "a1");
}

#[test]
fn a_part_of_a_model_removes_nothing() {
    let scratch = layouts();
    scratch.weights("adapter/adapter_model.safetensors", "x", 9);
    scratch.weights(&format!("part/{}", shard(1, 2)), "ab", 9);
    let before = tree(&scratch.at("1.wpk"));
    for source in ["adapter", "part"] {
        assert_says(scratch.compress(source, "1.wpk"), &["in place of the new weights"]);
    }
    assert!(tree(&scratch.at("1.wpk")) == before);
}

#[test]
fn a_folder_that_is_half_replaced_is_refused_until_it_is_written_again() {
    let scratch = layouts();
    rewrite(&scratch, 1, false);
    scratch.write("out/.weightpack-replacing", "");
    assert_says(scratch.load("out"), &["being replaced"]);
    assert_says(scratch.load(&format!("out/{INDEX}")), &["being replaced"]);
    assert_says(scratch.compress("out", "packed"), &["being replaced"]);
    rewrite(&scratch, 2, false);
    assert_eq!(scratch.load("out").unwrap(), "a2 b2 c2");
}

/// Loads `out` many times, while another thread calls `change` over and over. Each load must give one whole
/// model, or an error. `WEIGHTPACK_TEST_LOADS` sets their number.
fn load_while(scratch: &Scratch, mut change: impl FnMut() + Send) {
    let loads = std::env::var("WEIGHTPACK_TEST_LOADS").map_or(300, |count| count.parse().unwrap());
    let is_done = AtomicBool::new(false);
    let mut seen = std::collections::BTreeMap::<_, usize>::new();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                change();
            }
        });
        while (seen.values().sum::<usize>() < loads || seen.len() < 3) && !writer.is_finished() {
            *seen.entry(scratch.load("out").unwrap_or_else(|_| "refused".into())).or_default() += 1;
        }
        is_done.store(true, Relaxed);
    });
    println!("{seen:?}");
    assert!(
        seen.keys().all(|model| ["a0 b0 c0", "a1 b1 c1", "a2 b2 c2", "refused"].contains(&&**model)),
        "{seen:?}"
    );
}

#[test]
fn loads_that_overlap_forced_writes_give_no_mixture() {
    let (scratch, mut rng) = (layouts(), Rng(2));
    rewrite(&scratch, 0, true);
    load_while(&scratch, || rewrite(&scratch, rng.below(3), rng.below(2) == 0));

    // Here the names stay the same, and nothing but the folder's listing says which files there are.
    let scratch = Scratch::new();
    for model in 0..3 {
        for tensor in ["a", "b", "c"] {
            scratch.weights(&format!("{model}/{tensor}.safetensors"), tensor, model);
        }
        scratch.compress(&format!("{model}"), &format!("{model}.wpk")).unwrap();
    }
    rewrite(&scratch, 0, false);
    load_while(&scratch, || rewrite(&scratch, rng.below(3), false));
}

#[test]
fn loads_through_a_link_that_is_switched_give_no_mixture() {
    let (scratch, mut rng) = (Scratch::new(), Rng(3));
    (0..3).for_each(|model| scratch.sharded(&format!("{model}"), &["a", "b", "c"], model));
    load_while(&scratch, || {
        scratch.link("next", &format!("{}", rng.below(3)));
        fs::rename(scratch.at("next"), scratch.at("out")).unwrap();
    });
}

#[test]
fn a_folder_that_changes_while_it_is_packed_makes_no_output() {
    type Change = fn(&Scratch);
    let changes: [(&str, Change); 3] = [
        ("a.safetensors", |scratch| scratch.weights("in/a.safetensors", "ab", 2)),
        ("new.json", |scratch| scratch.write("in/new.json", "")),
        ("a.safetensors", |scratch| scratch.remove("in/a.safetensors")),
    ];
    for (name, change) in changes {
        // The change must come after the first file is done and before the last is. A busy machine may miss that.
        let (scratch, result) = std::iter::repeat_with(|| {
            let (scratch, progress) = (Scratch::new(), Progress::default());
            scratch.weights("in/a.safetensors", "a", 1);
            fs::File::create(scratch.at("in/z")).unwrap().set_len(32 << 20).unwrap();
            let options = Options::new().progress(&progress).threads(1);
            let result = std::thread::scope(|scope| {
                let packing = scope.spawn(|| compress(scratch.at("in"), scratch.at("out"), &options));
                while progress.done() < 1 << 20 && !packing.is_finished() {
                    std::thread::yield_now();
                }
                change(&scratch);
                let was_in_time = progress.done() < progress.total();
                Some(packing.join().unwrap()).filter(|_| was_in_time)
            });
            result.map(|result| (scratch, result))
        })
        .take(100)
        .flatten()
        .next()
        .unwrap();
        assert_says(result, &[name, "changed"]);
        assert!(!scratch.at("out").exists());
    }
}

#[test]
fn a_cancel_after_the_last_byte_keeps_the_earlier_file() {
    let (scratch, progress) = (Scratch::new(), Progress::default());
    scratch.write("out", "earlier");
    let output = Output::create(scratch.at("out"), &Options::new().force(true).progress(&progress)).unwrap();
    progress.cancel();
    assert_eq!(output.commit().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(tree(&scratch.at("")).into_values().eq([Some(b"earlier".to_vec())]));
}
