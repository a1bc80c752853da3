//! Access control lists, which the standard library does not reach.
#![expect(unsafe_code, reason = "Windows sets an access list only through these calls")]

use std::{
    io,
    os::windows::{
        ffi::OsStrExt,
        io::{AsRawHandle, FromRawHandle, OwnedHandle},
    },
    path::Path,
    ptr,
};

use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
use windows_sys::Win32::{
    Foundation::LocalFree,
    Security::{
        Authorization::{
            ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
        },
        DACL_SECURITY_INFORMATION, GetTokenInformation, PROTECTED_DACL_SECURITY_INFORMATION,
        PSECURITY_DESCRIPTOR, SECURITY_ATTRIBUTES, SetFileSecurityW, TOKEN_QUERY, TOKEN_USER, TokenUser,
    },
    System::Threading::{GetCurrentProcess, OpenProcessToken},
};

/// Gives this user full control of the folder and of the files that are or will be in it, and nobody else anything.
pub fn restrict_folder(folder: &Path) -> io::Result<()> {
    OwnerOnly::new("OICI")?.put_on(folder)?;
    // Windows opens a file without asking its folder, and one that was copied in keeps the list that it came with.
    let descriptor = OwnerOnly::new("")?;
    for entry in
        folder.read_dir()?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))
    {
        // Drafts and journals come and go, and one that is being deleted refuses all access.
        let _ = descriptor.put_on(&entry.path());
    }
    Ok(())
}

pub fn restrict_file(file: &Path) -> io::Result<()> {
    OwnerOnly::new("")?.put_on(file)
}

/// A pipe for this user alone. By default everyone may open one for reading, and so keep it busy.
pub fn private_pipe(options: &ServerOptions, name: &str) -> io::Result<NamedPipeServer> {
    let descriptor = OwnerOnly::new("")?;
    let mut attributes = SECURITY_ATTRIBUTES {
        nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
        lpSecurityDescriptor: descriptor.0,
        bInheritHandle: 0,
    };
    // SAFETY: the attributes and their descriptor are valid, and outlive the call.
    unsafe { options.create_with_security_attributes_raw(name, (&raw mut attributes).cast()) }
}

/// A security descriptor that inherits nothing, and has one entry: all rights for this user.
struct OwnerOnly(PSECURITY_DESCRIPTOR);

impl OwnerOnly {
    fn new(entry_flags: &str) -> io::Result<Self> {
        let rules: Vec<u16> =
            format!("D:P(A;{entry_flags};FA;;;{})\0", this_user()?).encode_utf16().collect();
        let mut descriptor = ptr::null_mut();
        // SAFETY: the text ends in NUL, and the result goes to a live local.
        check(unsafe {
            ConvertStringSecurityDescriptorToSecurityDescriptorW(
                rules.as_ptr(),
                SDDL_REVISION_1,
                &mut descriptor,
                ptr::null_mut(),
            )
        })?;
        Ok(Self(descriptor))
    }

    fn put_on(&self, path: &Path) -> io::Result<()> {
        let path: Vec<u16> = path.as_os_str().encode_wide().chain([0]).collect();
        let parts = DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
        // SAFETY: the path ends in NUL, and it and the descriptor outlive the call.
        check(unsafe { SetFileSecurityW(path.as_ptr(), parts, self.0) })
    }
}

impl Drop for OwnerOnly {
    fn drop(&mut self) {
        // SAFETY: Windows allocated it for us to free, and nothing else holds it.
        unsafe { LocalFree(self.0) };
    }
}

fn check(succeeded: i32) -> io::Result<()> {
    if succeeded == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The user's SID. Not the files' owner, which for an elevated process is the Administrators group.
fn this_user() -> io::Result<String> {
    // Aligned for the structure, with room for the largest SID behind it.
    let mut buffer = [0u64; 32];
    let (mut token, mut sid_text, mut used) = (ptr::null_mut(), ptr::null_mut(), 0);
    // SAFETY: each pointer is to a live local. The buffer is read only after the call has filled it, and
    // the text, which ends in NUL, before it is freed.
    unsafe {
        check(OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &mut token))?;
        let token = OwnedHandle::from_raw_handle(token);
        let size = size_of_val(&buffer) as u32;
        check(GetTokenInformation(
            token.as_raw_handle(),
            TokenUser,
            buffer.as_mut_ptr().cast(),
            size,
            &mut used,
        ))?;
        check(ConvertSidToStringSidW((*buffer.as_ptr().cast::<TOKEN_USER>()).User.Sid, &mut sid_text))?;
        let length = (0..).take_while(|&index| *sid_text.add(index) != 0).count();
        let sid = String::from_utf16_lossy(std::slice::from_raw_parts(sid_text, length));
        LocalFree(sid_text.cast());
        Ok(sid)
    }
}
