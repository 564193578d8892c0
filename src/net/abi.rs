//! Declares the parts of a C library's ABI that we use, so that a test can check them against its
//! headers.

/// Declares structs and constants, and lists them for the ABI test.
macro_rules! abi {
    (
        $(const $name:ident: $type:ty = $value:expr;)*
        $(struct $struct:ident { $($field:ident: $field_type:ty,)* })*
    ) => {
        $(pub const $name: $type = $value;)*
        $(#[repr(C)] pub struct $struct { $(pub $field: $field_type,)* })*

        #[cfg(test)]
        pub const CONSTANTS: &[(&str, i128)] = &[$((stringify!($name), $name as i128),)*];

        #[cfg(test)]
        pub const STRUCTS: &[$crate::net::abi::check::Struct] = &[$((
            stringify!($struct),
            size_of::<$struct>(),
            &[$((stringify!($field), std::mem::offset_of!($struct, $field), size_of::<$field_type>()),)*],
        ),)*];
    };
}

pub(crate) use abi;

#[cfg(test)]
pub mod check {
    use std::io::Write;
    use std::process::{Command, Stdio};

    /// A struct's name and size, and its fields' names, offsets and sizes.
    pub type Struct = (&'static str, usize, &'static [(&'static str, usize, usize)]);

    /// A name and a condition in C for each constant and field. The structs in `ours` are those that
    /// we allocate, so they must also be large enough.
    pub fn conditions(
        constants: &[(&str, i128)],
        structs: &[Struct],
        ours: &[&str],
    ) -> Vec<(String, String)> {
        let mut all = Vec::new();
        for &(name, value) in constants {
            all.push((name.into(), format!("(long long)({name}) == {}LL", value as i64)));
        }
        for &(name, size, fields) in structs {
            if ours.contains(&name) {
                all.push((name.into(), format!("sizeof(struct {name}) <= {size}")));
            }
            for (field, offset, size) in fields {
                let field = field.trim_start_matches("r#");
                let place = format!("offsetof(struct {name}, {field}) == {offset}");
                let size = format!("sizeof(((struct {name} *)0)->{field}) == {size}");
                all.push((format!("{name}.{field}"), format!("{place} && {size}")));
            }
        }
        all
    }

    /// Returns the compiler's complaints.
    pub fn compile(source: &str, include: Option<&str>) -> Result<(), String> {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-w", "-x", "c", "-"])
            .args(include.map(|folder| format!("-I{folder}")))
            .stdin(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| format!("cc: {error}"))?;
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
    }

    /// Says that the check is skipped if the header is missing.
    pub fn has_header(header: &str) -> bool {
        let Err(why) = compile(&format!("#include <{header}>\n"), None) else { return true };
        assert!(std::env::var_os("FANRAIL_TEST_NO_SKIP").is_none(), "{why}");
        crate::os::process::print_line(&format!("skipped: an ABI check, as {header} is missing"));
        false
    }
}
