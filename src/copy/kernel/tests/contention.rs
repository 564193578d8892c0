//! Measures how our kernels and an application's affect each other. Run with `--release --
//! --ignored --nocapture`, and with several values of `CUDA_DEVICE_MAX_CONNECTIONS`.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::thread::{scope, sleep};

use super::speed::{POOL_BYTES, RING_BYTES, SLOT_BYTES, Traffic};
use super::*;
use crate::copy::kernel::independence::check_independent;
use crate::copy::kernel::{DEFAULT_BLOCKS, Kernels};
use crate::copy::random_ops::noise;

/// Square bf16 products by cuBLAS.
struct Model {
    gemm: Gemm,
    set_stream: SetStream,
    handle: usize,
    matrices: [Buffer; 3],
}

type SetStream = unsafe extern "C" fn(*mut c_void, sys::CUstream) -> c_int;

/// `cublasGemmEx`.
#[rustfmt::skip]
type Gemm = unsafe extern "C" fn(
    *mut c_void, c_int, c_int, c_int, c_int, c_int, &f32, u64, c_int, c_int, u64, c_int, c_int,
    &f32, u64, c_int, c_int, c_int, c_int,
) -> c_int;

impl Model {
    const LARGEST: usize = 8192;

    fn new() -> Option<Self> {
        // SAFETY: loading cuBLAS runs nothing that concerns us.
        let open = |name: &CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let names = [c"libcublas.so.13", c"libcublas.so.12", c"libcublas.so.11"];
        let Some(library) = names.into_iter().map(open).find(|it| !it.is_null()) else {
            crate::os::process::print_line("skipped: there is no cuBLAS");
            return None;
        };
        // Zeroes draw less power, and would flatter the GPU. These are numbers of either sign near 1.
        let mut numbers = noise(&mut fastrand::Rng::new(), 2 * Self::LARGEST * Self::LARGEST);
        numbers.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x80 | 0x3f);
        let matrices = [(); 3].map(|()| Buffer::new(GPU, numbers.len()));
        matrices.iter().for_each(|matrix| matrix.write(&numbers));
        let mut handle = null_mut();
        // SAFETY: these are the functions' signatures in every cuBLAS named above.
        unsafe {
            let find = |name: &CStr| libc::dlsym(library, name.as_ptr());
            let create: unsafe extern "C" fn(&mut *mut c_void) -> c_int =
                std::mem::transmute(find(c"cublasCreate_v2"));
            let set_stream: SetStream = std::mem::transmute(find(c"cublasSetStream_v2"));
            let gemm: Gemm = std::mem::transmute(find(c"cublasGemmEx"));
            assert_eq!(create(&mut handle), 0);
            Some(Self { gemm, set_stream, handle: handle as usize, matrices })
        }
    }

    fn enqueue(&self, n: c_int, stream: &Stream) {
        const BF16: c_int = 14;
        const IN_F32: c_int = 68;
        let ([a, b, c], handle) = (self.matrices.each_ref().map(Buffer::address), self.handle as _);
        // SAFETY: the stream is ours, and the matrices are large enough.
        #[rustfmt::skip]
        let statuses = unsafe {[
            (self.set_stream)(handle, stream.raw()),
            (self.gemm)(handle, 1, 0, n, n, n, &1.0, a, BF16, n, b, BF16, n, &0.0, c, BF16, n, IN_F32, -1),
        ]};
        assert_eq!(statuses, [0, 0]);
    }

    /// Enqueues `products`, and calls `meanwhile` until they are done. Returns the seconds for each.
    fn run(&self, n: c_int, products: u32, mut meanwhile: impl FnMut()) -> f64 {
        let (stream, start) = (new_stream(), Instant::now());
        scope(|scope| {
            let model = scope.spawn(|| {
                let _entered = enter(GPU).unwrap();
                (0..products).for_each(|_| self.enqueue(n, &stream));
                // SAFETY: the stream is ours.
                ok(unsafe { sys::cuStreamSynchronize(stream.raw()) });
            });
            while !model.is_finished() {
                meanwhile();
            }
        });
        start.elapsed().as_secs_f64() / f64::from(products)
    }
}

#[test]
#[ignore = "a measurement"]
fn measure_beside_matrix_products() {
    const OFFERED_BYTES_PER_SECOND: f64 = 50e9;
    let Some(_gpu) = take_gpu() else { return };
    let Some(model) = Model::new() else { return };
    let (pool, ring) = (Buffer::new(GPU, POOL_BYTES), Buffer::new(GPU, RING_BYTES));
    let traffic = Traffic::new(4096, SLOT_BYTES, [(pool.address(), true), (ring.address(), false)]);
    for (n, products) in [(8192, 130), (4096, 1000)] {
        let alone = || model.run(n, products, || ());
        alone();
        println!("a product of {n} takes {:.0} µs alone", alone() * 1e6);
        for (blocks, depth) in [(4, 32), (8, 32), (16, 32), (32, 32), (16, 8)] {
            let (mut kernels, before) = (Kernels::new(0, blocks).unwrap(), alone());
            let (start, mut launched) = (Instant::now(), 0);
            let contention = model.run(n, products, || {
                let due =
                    start.elapsed().as_secs_f64() * OFFERED_BYTES_PER_SECOND / SLOT_BYTES as f64;
                if launched - kernels.finished().unwrap() < depth && (launched as f64) < due {
                    launched = launch(&mut kernels, &traffic.nth(launched)).unwrap();
                }
            });
            println!(
                "  {blocks:2} blocks, {depth:2} slots: {:4.1} GB/s, products {:+.1}%",
                (launched * SLOT_BYTES as u64) as f64 / start.elapsed().as_nanos() as f64,
                (contention / before - 1.0) * 100.0
            );
        }
    }
}

#[test]
#[ignore = "a measurement"]
fn measure_beside_busy_streams() {
    let Some(_gpu) = take_gpu() else { return };
    let Some(model) = Model::new() else { return };
    let mut kernels = Kernels::new(0, DEFAULT_BLOCKS).unwrap();
    model.run(8192, 1, || ());
    for count in [1, 4, 8, 32] {
        let streams: Vec<_> = (0..count).map(|_| new_stream()).collect();
        streams.iter().cycle().take(96).for_each(|stream| model.enqueue(8192, stream));
        let start = Instant::now();
        let number = launch(&mut kernels, &[]);
        finish(&mut kernels, number);
        let ours = start.elapsed();
        // SAFETY: a context is current.
        ok(unsafe { sys::cuCtxSynchronize() });
        println!(
            "  {:.0?} of products on {count} streams: ours ends in {ours:.1?}",
            start.elapsed()
        );
    }
}

#[test]
#[ignore = "a measurement"]
fn measure_beside_held_streams() {
    let Some(_gpu) = take_gpu() else { return };
    let (mut kernels, counter) =
        (Kernels::new(0, DEFAULT_BLOCKS).unwrap(), Counter::new(GPU).unwrap());
    let start = Instant::now();
    println!(
        "independent: {}, in {:.1?}",
        check_independent(&mut kernels).unwrap(),
        start.elapsed()
    );
    let streams: Vec<_> = (0..32).map(|_| new_stream()).collect();
    streams.iter().for_each(|stream| advance(&counter, stream.raw().cast()));
    for at_once in [1, 2, 4, 7, 8, 31] {
        let mut is_blocked = |held: &&[Stream]| {
            let poll: Vec<_> = held.iter().map(|stream| hold(stream.raw().cast())).collect();
            held.iter().for_each(|stream| advance(&counter, stream.raw().cast()));
            let number = launch(&mut kernels, &[]);
            let has_run = within(SETTLE_TIME / 20, || kernels.finished().ok() == number);
            drop(poll);
            finish(&mut kernels, number);
            // SAFETY: a context is current.
            ok(unsafe { sys::cuCtxSynchronize() });
            !has_run
        };
        let blocked = streams.windows(at_once).filter(&mut is_blocked).count();
        println!("  {at_once} of 32 streams held: blocked in {blocked} of {} ways", 33 - at_once);
    }
}

/// An application's call that waits for a held stream may keep a lock of the driver's meanwhile.
#[test]
#[ignore = "a measurement"]
fn measure_beside_blocked_calls() {
    let Some(_gpu) = take_gpu() else { return };
    let (mut kernels, counter) =
        (Kernels::new(0, DEFAULT_BLOCKS).unwrap(), Counter::new(GPU).unwrap());
    let (stream, buffer) = (new_stream(), Buffer::new(GPU, 4096));
    let ptx = concat!(include_str!("../../../gpu/kernels.ptx"), "\0");
    // SAFETY: each call has valid arguments, and a context is current when it is made.
    let calls: [(&str, &(dyn Fn() + Sync)); 8] = unsafe {
        [
            ("nothing", &|| ()),
            ("synchronising", &|| ok(sys::cuCtxSynchronize())),
            ("a copy to pageable memory", &|| {
                ok(sys::cuMemcpyDtoHAsync_v2(
                    [0u8; 8].as_mut_ptr().cast(),
                    buffer.address(),
                    8,
                    stream.raw(),
                ));
            }),
            ("5,000 launches", &|| (0..5000).for_each(|_| advance(&counter, stream.raw().cast()))),
            ("allocating pinned memory", &|| _ = pinned::allocate(4 << 20).unwrap()),
            ("allocating and freeing", &|| {
                let mut address = 0;
                ok(sys::cuMemAlloc_v2(&mut address, 64 << 20));
                ok(sys::cuMemFree_v2(address));
            }),
            ("pinning and unpinning", &|| drop(Buffer::new(Device::Host, 4096))),
            ("loading a kernel", &|| {
                let (mut module, mut function) = (null_mut(), null_mut());
                ok(sys::cuModuleLoadData(&mut module, ptx.as_ptr().cast()));
                ok(sys::cuModuleGetFunction(&mut function, module, c"fanrail_copy".as_ptr()));
            }),
        ]
    };
    for (name, call) in calls {
        let (event, release) = (record(stream.raw().cast()), hold(stream.raw().cast()));
        advance(&counter, stream.raw().cast());
        scope(|scope| {
            let application = scope.spawn(|| enter(GPU).map(|_entered| call()).unwrap());
            let asker = scope.spawn(|| {
                sleep(SETTLE_TIME);
                let start = Instant::now();
                event.is_done().map(|_| start.elapsed()).unwrap()
            });
            scope.spawn(|| {
                sleep(3 * SETTLE_TIME);
                drop(release);
            });
            sleep(SETTLE_TIME);
            let (waits, start) = (!application.is_finished(), Instant::now());
            let number = launch(&mut kernels, &[]);
            let launched = start.elapsed();
            finish(&mut kernels, number);
            println!(
                "  {name}: waits {waits}; our launch returns in {launched:.0?} and ends in {:.0?}; a query takes {:.0?}",
                start.elapsed(),
                asker.join().unwrap()
            );
        });
    }
}
