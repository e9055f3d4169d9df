//! `weightpack zstd`.

use weightpack_testkit::skip;

use crate::support::*;

fn with_text() -> Folder {
    let folder = Folder::new();
    folder.ok("rm m.safetensors; seq 100000 > a; cp a original");
    folder
}

#[test]
fn files_keep_zstds_names_modes_and_dates() {
    let folder = with_text();
    folder.ok("chmod 640 a; touch -d 2001-02-03 a; weightpack zstd a; weightpack zstd -t a.zst");
    folder.fails("weightpack zstd a", 1, &["a.zst: it exists already"]);
    folder.ok("weightpack zstd -f --rm a; test ! -e a; weightpack zstd -d --rm -k a.zst; cmp a original; test -e a.zst");
    assert_eq!(folder.ok("stat -c %a a; date -r a +%F"), "640\n2001-02-03\n");
    folder.ok("weightpack zstd -c --rm a > b.zst; test -e a; weightpack decompress b.zst; cmp a b");
    folder.ok("weightpack zstd a b -o both.zst; weightpack zstd -dc both.zst | cmp - <(cat a b)");
    folder.ok("weightpack zstd -f --rm a -o /dev/null; test -c /dev/null -a -e a");
}

#[test]
fn levels_are_read_in_every_spelling() {
    let folder = with_text();
    let content = folder.read("a");
    for (flags, level) in
        [("", 3), ("-1", 1), ("-9kT2", 9), ("-T0 -q12", 12), ("--fast", -1), ("-5 --fast=4", -4)]
    {
        folder.ok(&format!("weightpack zstd {flags} --no-check -fo out a"));
        assert!(folder.read("out") == weightpack_zstd::compress(&content, level), "{flags}");
    }
    folder.ok("seq 3000 > b");
    for (flags, level) in [("-19", 19), ("-22", 19), ("--ultra -22", 22), ("-30 --ultra", 22)] {
        folder.ok(&format!("weightpack zstd {flags} --no-check -fo out b"));
        assert!(folder.read("out") == weightpack_zstd::compress(&folder.read("b"), level), "{flags}");
    }
    folder.fails("weightpack zstd -20 b", 0, &["level 20 acts as 19 without --ultra"]);
    folder.ok("cp a ./-5; weightpack zstd -- -5; test -e ./-5.zst");
}

#[test]
fn pipes_and_tar_work() {
    let folder = with_text();
    folder.ok("weightpack zstd --long < a | weightpack zstd -d | cmp - a; weightpack zstd < /dev/null | weightpack zstd -d | cmp - /dev/null");
    folder.ok("tar -I 'weightpack zstd' -cf t.tar.zst a; rm a; tar -I 'weightpack zstd' -xf t.tar.zst; cmp a original");
    assert_eq!(fails(&mut folder.shell("weightpack zstd -dc t.tar.zst | head -c 1"), 141, &[]), "");
}

#[test]
fn a_bad_file_fails_and_the_others_go_on() {
    let folder = with_text();
    folder.ok("weightpack zstd --rm a; head -c -1 a.zst > cut.zst");
    folder.fails(
        "weightpack zstd -d --rm cut.zst absent.zst original a.zst",
        1,
        &["cut.zst", "cut short", "absent.zst", ".zst; give"],
    );
    assert_eq!(folder.names(), ["a", "cut.zst", "original"]);
    folder.fails("weightpack zstd -f a -o a", 1, &["the output is the source"]);
    folder.fails("weightpack zstd --long=28 < a | weightpack zstd -t", 1, &["--long"]);
    folder.ok("weightpack zstd --long=28 < a | weightpack zstd -t --long=28");
    folder.fails("weightpack zstd -D original a; weightpack zstd -t a.zst", 1, &["a.zst"]);
    folder.ok("weightpack zstd -dc -D original a.zst | cmp - a");
}

#[test]
fn the_standard_tools_agree() {
    let folder = with_text();
    if !folder.shell("command -v zstd && command -v lz4").output().unwrap().status.success() {
        return skip("zstd or lz4 is not installed");
    }
    folder.ok("weightpack zstd -c a | zstd -d | cmp - a; zstd -19 -c a | weightpack zstd -d | cmp - a");
    folder.ok("for flags in -1 -l '-BD -B4 -BX --content-size'; do lz4 $flags -c a > b.lz4; weightpack decompress -f b.lz4; cmp a b; done");
}

#[test]
fn a_dictionary_is_trained_on_files_folders_or_pieces() {
    let folder = with_text();
    folder.ok(r#"mkdir s; for i in $(seq 40); do echo "{\"model\": \"layers.$i.attention\", \"dtype\": \"bfloat16\"}" > s/$i; done"#);
    folder.ok("weightpack zstd --train s/*; weightpack zstd --train-cover -r s -o same; cmp dictionary same");
    folder.ok(
        "weightpack zstd -D dictionary s/7 -o 7.zst; weightpack zstd -dc -D dictionary 7.zst | cmp - s/7",
    );
    assert!(folder.read("7.zst").len() < folder.read("s/7").len() * 2 / 3);

    folder.fails("weightpack zstd --train a", 1, &["at least 5 samples", "-B"]);
    folder.fails("weightpack zstd --train", 1, &["name the files"]);
    folder.fails("weightpack zstd --train s/* absent -o other", 1, &["absent"]);
    folder.fails("weightpack zstd --train -r s --maxdict=100 -o other", 1, &["256 bytes"]);
    folder.fails("weightpack zstd --train -r s", 1, &["dictionary: it exists already"]);
    folder.fails("weightpack zstd --train -fr s -o s/7", 1, &["one of the samples"]);
    let pieces = "weightpack zstd --train-fastcover=k=200,d=8 -B1K -M20K --maxdict 2K --dictID=77 -f a";
    folder.fails(pieces, 0, &["not used", "only the first", "from 20 samples"]);
    let bytes = folder.read("dictionary");
    assert!(bytes.len() <= 2048);
    assert_eq!(weightpack_zstd::Dictionary::new(&bytes).unwrap().id(), 77);
}
