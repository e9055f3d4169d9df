//! How skipped tests are reported. The ignored tests here are samples, which the others run in a child process.
#![cfg(unix)]

use std::process::Command;

use weightpack_testkit::{shared, skip, skip_for_hardware};

#[test]
#[ignore = "a sample for the other tests"]
fn sample_passes() {
    assert!(std::env::var_os("WEIGHTPACK_TEST_SKIPS").is_some());
}

#[test]
#[ignore = "a sample for the other tests"]
fn sample_lacks_a_tool() {
    skip("no tool");
}

#[test]
#[ignore = "a sample for the other tests"]
fn sample_lacks_hardware() {
    skip_for_hardware("no GPU");
    skip_for_hardware("no GPU");
}

#[test]
#[ignore = "a sample for the other tests"]
fn sample_lacks_material() {
    assert_eq!(shared("absent"), None);
}

/// Runs the samples as Cargo would, and checks the status and the report.
#[track_caller]
fn assert_reports(variables: &[(&str, &str)], succeeds: bool, lines: &[&str]) {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/report-skips.sh"))
        .arg(std::env::current_exe().unwrap())
        .arg("--ignored")
        .env_remove("WEIGHTPACK_TEST_SHARED")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() == succeeds && lines.iter().all(|line| report.contains(line)),
        "{report}"
    );
}

#[test]
fn a_skipped_test_is_not_counted_as_passed() {
    let lines = [
        "test sample_passes ... ok",
        "test sample_lacks_a_tool ... skipped",
        "skipped sample_lacks_hardware: no GPU",
        "ok. 1 passed; 3 skipped; 0 failed",
    ];
    assert_reports(&[("CI", "")], true, &lines);
}

#[test]
fn in_ci_only_missing_hardware_is_an_excuse() {
    assert_reports(
        &[("CI", "true")],
        false,
        &["no tool", "absent is missing", "1 passed; 1 skipped; 2 failed"],
    );
}

#[test]
fn a_machine_can_declare_that_it_has_no_outside_material() {
    let variables = [("CI", "true"), ("WEIGHTPACK_TEST_SHARED", "")];
    assert_reports(&variables, false, &["test sample_lacks_material ... skipped", "2 skipped; 1 failed"]);
}
