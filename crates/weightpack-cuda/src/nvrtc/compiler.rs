//! NVRTC, looked up once at run time.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;

/// Names the library to use, in place of a search.
const VARIABLE: &str = "WEIGHTPACK_NVRTC";
const NAMES: [&str; 2] = if cfg!(windows) {
    ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"]
} else {
    ["libnvrtc.so.13", "libnvrtc.so.12"]
};

type Program = usize;
type Text = *const c_char;

pub(super) struct Compiler {
    pub(super) version: String,
    create: unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int,
    cubin_len: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    cubin: unsafe extern "C" fn(Program, *mut u8) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    _libraries: [Option<Library>; 2],
}

impl Compiler {
    pub(super) fn get() -> Option<&'static Self> {
        static COMPILER: OnceLock<Option<Compiler>> = OnceLock::new();
        COMPILER.get_or_init(|| candidates().iter().find_map(|path| Self::open(path.as_ref()))).as_ref()
    }

    fn open(path: &Path) -> Option<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: NVRTC's initialisers have no preconditions, each signature is the one in its reference, and
        // the library lives as long as the pointers.
        unsafe {
            let library = Library::new(path).ok()?;
            let version =
                library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion");
            succeeded(version.ok()?(&mut major, &mut minor))?;
            // NVRTC looks for its built-ins by name, which finds them off the search path only if they are loaded.
            let builtins = Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
            Some(Self {
                version: format!("NVRTC {major}.{minor}"),
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                cubin_len: *library.get("nvrtcGetCUBINSize").ok()?,
                cubin: *library.get("nvrtcGetCUBIN").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                _libraries: [Some(library), builtins.ok()],
            })
        }
    }

    /// The cubin of `prelude` followed by the first of the named sources, which may include the others.
    pub(super) fn compile(
        &self,
        prelude: &str,
        sources: &[(&str, &str)],
        options: &[String],
    ) -> Option<Vec<u8>> {
        let main = CString::new(format!("{prelude}#include \"{}\"\n", sources.first()?.0)).ok()?;
        let names = Texts::new(sources.iter().map(|source| source.0))?;
        let headers = Texts::new(sources.iter().map(|source| source.1))?;
        let options = Texts::new(options.iter().map(String::as_str))?;
        let (mut program, mut len) = (0, 0);
        // SAFETY: each list holds as many C strings as its count says, the cubin gets the room that NVRTC asks
        // for, and the program is destroyed last.
        unsafe {
            let (main, name) = (main.as_ptr(), c"main.cu".as_ptr());
            succeeded((self.create)(&mut program, main, name, names.count(), headers.list(), names.list()))?;
            let cubin = succeeded((self.compile)(program, options.count(), options.list()))
                .and_then(|()| succeeded((self.cubin_len)(program, &mut len)))
                .and_then(|()| {
                    let mut cubin = vec![0; len];
                    succeeded((self.cubin)(program, cubin.as_mut_ptr())).map(|()| cubin)
                });
            (self.destroy)(&mut program);
            cubin.filter(|cubin| !cubin.is_empty())
        }
    }
}

fn succeeded(code: c_int) -> Option<()> {
    (code == 0).then_some(())
}

/// The library's names on the search path, and then in the toolkit's usual folders.
fn candidates() -> Vec<OsString> {
    if let Some(path) = std::env::var_os(VARIABLE) {
        return Vec::from_iter((!path.is_empty()).then_some(path));
    }
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let folders = toolkits.chain(["/usr/local/cuda".into()]).filter(|root| Path::new(root).is_absolute());
    let folders = folders.map(|root| Path::new(&root).join(if cfg!(windows) { "bin" } else { "lib64" }));
    let installed = folders.flat_map(|folder| NAMES.map(|name| folder.join(name).into()));
    NAMES.into_iter().map(OsString::from).chain(installed).collect()
}

/// A C array of C strings.
struct Texts {
    pointers: Vec<Text>,
    _strings: Vec<CString>,
}

impl Texts {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Option<Self> {
        let strings = texts.map(|text| CString::new(text).ok()).collect::<Option<Vec<_>>>()?;
        Some(Self { pointers: strings.iter().map(|string| string.as_ptr()).collect(), _strings: strings })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn list(&self) -> *const Text {
        self.pointers.as_ptr()
    }
}
