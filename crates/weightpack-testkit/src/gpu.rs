//! Running GPU tests: on the mock driver, or with `WEIGHTPACK_TEST_GPU=real` on the machine's own.
//!
//! A process can load only one driver, so a test on the mock runs again in a child process that is set up for it.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

const IN_CHILD: &str = "WEIGHTPACK_TEST_CHILD";

/// Whether tests use a real GPU.
pub fn is_real() -> bool {
    std::env::var("WEIGHTPACK_TEST_GPU").as_deref() == Ok("real")
}

/// The second number on a GPU. The first on the mock, or with `WEIGHTPACK_TEST_SMALL` set, as for a sanitizer.
pub fn scaled(mock: usize, real: usize) -> usize {
    if is_real() && std::env::var_os("WEIGHTPACK_TEST_SMALL").is_none() { real } else { mock }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?} did not start: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}

/// The folder of the mock driver, and the sanitizer's library.
fn mock() -> &'static (PathBuf, String) {
    static BUILT: OnceLock<(PathBuf, String)> = OnceLock::new();
    BUILT.get_or_init(|| {
        let folder = std::env::current_exe().unwrap().parent().unwrap().with_file_name("mock-cuda");
        run(Command::new("bash")
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("mock/build.sh"))
            .arg(&folder));
        (folder, run(Command::new("g++").arg("-print-file-name=libasan.so")).trim().to_owned())
    })
}

/// Makes a command use the mock driver. Returns false, and says that the test is skipped, where there is none.
///
/// The settings are the mock's variables, and `MOCK_CUDA_OLD` picks the driver that lacks a symbol.
pub fn use_mock(command: &mut Command, settings: &[(&str, &str)]) -> bool {
    if is_real() || !cfg!(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")) {
        crate::skip_for_hardware("it needs the mock driver");
        return false;
    }
    let (folder, sanitizer) = mock();
    let old = settings.iter().any(|&(name, _)| name == "MOCK_CUDA_OLD");
    command.env("LD_LIBRARY_PATH", folder.join(if old { "old" } else { "" })).env("LD_PRELOAD", sanitizer);
    command.env("ASAN_OPTIONS", "detect_leaks=0:allocator_may_return_null=1").envs(settings.iter().copied());
    true
}

/// Runs the body of a test on the mock driver, and checks that it leaves nothing behind there.
pub fn on_mock(settings: &[(&str, &str)], body: impl FnOnce()) {
    if std::env::var_os(IN_CHILD).is_some() {
        // Holding the library keeps its counters alive.
        let _driver = library();
        body();
        assert_eq!(["live_objects", "retained_contexts", "context_depth"].map(ask_mock), [0; 3]);
        return;
    }
    let test = std::thread::current().name().expect("tests run on named threads").to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    if use_mock(&mut command, settings) {
        let output =
            run(command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(IN_CHILD, "1"));
        assert!(output.contains("1 passed"), "the test did not run:\n{output}");
    }
}

/// Runs the body of a test on whichever driver is in use.
pub fn on_gpu(body: impl FnOnce()) {
    if is_real() { body() } else { on_mock(&[], body) }
}

fn library() -> libloading::Library {
    // SAFETY: the mock's initialisers have no preconditions.
    unsafe { libloading::Library::new("libcuda.so.1") }.unwrap()
}

/// Reads a counter of the mock: `live_objects`, `retained_contexts` (a bit for each device), or
/// `context_depth` (this thread's).
pub fn ask_mock(counter: &str) -> i32 {
    // SAFETY: each counter is a function of this signature.
    unsafe { library().get::<unsafe extern "C" fn() -> i32>(&*format!("mock_{counter}")).unwrap()() }
}
