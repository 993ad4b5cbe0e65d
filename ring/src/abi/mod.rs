//! Wire layouts. Every type accepts any bytes, so an unknown value is an ordinary error.

#[cfg(target_endian = "big")]
compile_error!("the layouts use native integers for little-endian fields");

/// Declares padding-free wire structures, and checks their sizes at compile time.
macro_rules! wire_structs {
    ($($(#[$meta:meta])* $name:ident($size:literal) {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)*
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

/// Declares an integer with named values, of which the wire may hold others too.
macro_rules! wire_enum {
    ($(#[$meta:meta])* $name:ident($repr:ty) { $($variant:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        impl $name {
            $(pub const $variant: Self = Self($value);)*
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$variant => f.write_str(stringify!($variant)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($name)),
                }
            }
        }
    };
}

/// Declares a set of bits, of which the wire may hold unknown ones too.
macro_rules! wire_flags {
    ($(#[$meta:meta])* $name:ident($repr:ty) { $($flag:ident = $bit:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub $repr);

        bitflags::bitflags! {
            impl $name: $repr {
                $(const $flag = 1 << $bit;)*
            }
        }
    };
}

mod attributes;
pub mod command;
mod completion;
pub mod extension;
mod gid;
pub mod pci;
pub mod vfio_user;
mod work;

pub use attributes::*;
pub use completion::*;
pub use gid::{Gid, Mac};
pub use work::*;

pub const PAGE_SIZE: u64 = 4096;
/// Addresses in one page directory, or in one of its tables.
pub const ADDRESSES_PER_PAGE: u64 = PAGE_SIZE / 8;
/// The most pages that a directory of one page can list.
pub const STOCK_MAX_PAGES: u64 = ADDRESSES_PER_PAGE * ADDRESSES_PER_PAGE;
/// The most pages that a directory can list: 1 GiB that starts anywhere in a page. The address of
/// the last table is then the first word of the next page.
pub const MAX_PAGES: u64 = STOCK_MAX_PAGES + 1;

/// The oldest ABI version.
pub const VERSION_MIN: u32 = 17;
/// The first version with RoCE v2.
pub const VERSION_ROCE_V2: u32 = 18;
/// The first version in which a QP's number is apart from its handle.
pub const VERSION_QP_HANDLE: u32 = 20;
/// The newest ABI version.
pub const VERSION: u32 = 20;

/// The number of the only port.
pub const PORT: u8 = 1;
/// The only partition key.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The QP number at which connection managers listen.
pub const GSI_QPN: u32 = 1;
/// The QP number of all multicast groups.
pub const MULTICAST_QPN: u32 = 0xff_ffff;
/// The Q_Key of QP1.
pub const GSI_QKEY: u32 = 0x8001_0000;
/// The context handle that stands for the guest's kernel.
pub const KERNEL_CONTEXT: u32 = 0;
