//! An engine's workers: where each runs, and starting and stopping them.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use super::control_thread::ControlRequest;
use super::info::WorkerInfo;
use super::worker_thread::{self, Supervisor, WorkerConfig, WorkerRequest};
use crate::copy::kernel::{self, Kernels, LaunchWaker};
use crate::copy::{GpuJobs, GpuThreads, TestPattern};
use crate::error::{Result, err};
use crate::gpu;
use crate::limits::{RAILS, WORKERS};
use crate::net::{Backend, NicInfo, Registrar};
use crate::os::outcome::Outcome;
use crate::os::sync::{Mailbox, lock};
use crate::proto::events::{FromWorker, ToControl, ToWorker};
use crate::proto::path_choice::NicRates;
use crate::proto::rights::Rights;
use crate::proto::wire::{CONTROL_ENDPOINTS, PRIMARY_ENDPOINTS};
use crate::settings::{Nics, Settings, blame};
use crate::topology::{Machine, PciAddress, Placement, claim_core};
use crate::types::{Device, WorkerId};

pub struct Worker {
    pub id: WorkerId,
    pub info: WorkerInfo,
    pub mailbox: Arc<Mailbox<WorkerRequest>>,
    pub lazy: LazyResources,
    pub nic_rates: NicRates,
    /// `None` if the worker has no copy kernels. Otherwise, whether they run while the
    /// application's streams wait.
    kernels_are_independent: Option<bool>,
    launch_waker: Option<LaunchWaker>,
    registrar: Outcome<Arc<dyn Registrar>>,
}

impl Worker {
    /// Waits until the worker's rails have opened.
    pub fn registrar(&self) -> Result<Arc<dyn Registrar>> {
        self.registrar.wait()
    }

    pub fn can_copy(&self, device: Device) -> bool {
        device == Device::Host
            || (self.has_kernels() && self.info.gpu.map(Device::Cuda) == Some(device))
    }

    pub fn has_kernels(&self) -> bool {
        self.kernels_are_independent.is_some()
    }

    /// Wakes the thread that launches its kernels, so that the two need not wake one after the other.
    pub fn expect_gpu_copy(&self) {
        self.launch_waker.iter().for_each(LaunchWaker::expect_launch);
    }

    pub fn waits_behind_streams(&self) -> bool {
        self.kernels_are_independent == Some(false)
    }
}

/// What a worker sets up when a region first needs it.
#[derive(Default)]
pub struct LazyResources {
    /// The size of a slot, or `None` if the ring could not be had.
    pub rings: [OnceLock<Option<u32>>; 2],
    pub sample: OnceLock<Option<TestPattern>>,
}

type Rings = Vec<Box<dyn Send>>;

pub struct WorkerPool {
    /// The entries are filled in order, and are read without a lock.
    workers: [OnceLock<Worker>; WORKERS],
    /// `None` once the engine has stopped.
    threads: Mutex<Option<Vec<JoinHandle<Rings>>>>,
    /// What only [`free`](Self::free) may wait for, because the CUDA driver can block it.
    gpu_threads: Mutex<Vec<GpuThreads>>,
    rings: Mutex<Rings>,
    /// Held while deciding whether a worker is needed.
    starting: Mutex<()>,
    control: Arc<Mailbox<ControlRequest>>,
    pub rights: Rights,
    machine: Machine,
    backend: Arc<dyn Backend>,
    /// The NICs that the settings allow.
    nics: Vec<NicInfo>,
    has_devices: bool,
    most_nics: Option<usize>,
    settings: Settings,
}

struct ControlSupervisor(WorkerId, Arc<Mailbox<ControlRequest>>);

impl Supervisor for ControlSupervisor {
    fn event(&self, event: FromWorker) {
        self.1.push(ControlRequest::ToControl(ToControl::FromWorker(self.0, event)));
    }

    fn wake(&self) {
        self.1.wake();
    }

    fn crashed(&self) {
        tracing::error!("worker {} has crashed; the engine is shutting down", self.0);
        self.1.send(ControlRequest::Stop);
    }
}

/// The NICs that the `nics` setting names, or else all.
pub fn usable(all: &[NicInfo], wanted: &Nics) -> Result<Vec<NicInfo>> {
    let Nics::Named(names) = wanted else { return Ok(all.to_vec()) };
    let is_named = |nic: &NicInfo, name: &str| {
        // libfabric adds `-rdm` to a device's name, and NCCL adds its port.
        let bare = name.strip_suffix("-rdm").or(name.strip_suffix(":1"));
        nic.name.eq_ignore_ascii_case(bare.unwrap_or(name))
            || name.parse().is_ok_and(|pci| nic.pci == Some(pci))
    };
    let is_unknown = |name: &&String| !all.iter().any(|nic| is_named(nic, name));
    if let Some(name) =
        names.iter().find(is_unknown).map(String::as_str).or(names.is_empty().then_some(""))
    {
        let known: Vec<&str> = all.iter().map(|nic| nic.name.as_str()).collect();
        let known = known.join(", ");
        return Err(blame("nics")(err!(
            Unavailable,
            "there is no NIC {name:?}; there are {known}"
        )));
    }
    let named = all.iter().filter(|nic| names.iter().any(|name| is_named(nic, name)));
    Ok(named.cloned().collect())
}

impl WorkerPool {
    pub fn new(
        backend: Arc<dyn Backend>,
        settings: &Settings,
        control: Arc<Mailbox<ControlRequest>>,
    ) -> Result<Self> {
        Ok(Self {
            workers: [const { OnceLock::new() }; WORKERS],
            threads: Mutex::new(Some(Vec::new())),
            gpu_threads: Mutex::default(),
            rings: Mutex::default(),
            starting: Mutex::new(()),
            control,
            rights: Rights::default(),
            machine: Machine::detect()?,
            nics: usable(&backend.info().nics, &settings.nics)?,
            has_devices: backend.info().capabilities.has_devices,
            backend,
            most_nics: if let Nics::Count(count) = settings.nics { Some(count) } else { None },
            settings: settings.clone(),
        })
    }

    /// Starts the workers that the settings call for, all at once.
    pub fn start(&self, host_workers: Option<usize>) -> Result<()> {
        let gpus = self.settings.gpus.as_deref();
        for &ordinal in gpus.unwrap_or_default() {
            self.start_for_gpu(ordinal).map_err(blame("gpus"))?;
        }
        let has_gpus =
            gpus.map_or_else(|| self.has_devices && gpu::count() > 0, |gpus| !gpus.is_empty());
        if host_workers.is_some() || !has_gpus {
            self.start_for_host(host_workers)?;
        }
        self.iter().try_for_each(|worker| worker.registrar().map(drop))
    }

    /// A NIC without a PCI address gets one that no machine has.
    fn addresses(&self) -> Vec<PciAddress> {
        let made_up = |index: usize| PciAddress::new(u32::MAX, index as u8, 0, 0);
        let each =
            self.nics.iter().enumerate().map(|(index, nic)| nic.pci.unwrap_or(made_up(index)));
        each.filter(|_| self.has_devices).collect()
    }

    fn start_for_gpu(&self, ordinal: u32) -> Result<&Worker> {
        let placement = self.machine.place_gpu(gpu::pci_address(ordinal)?, &self.addresses());
        let most = self.most_nics.unwrap_or(if self.has_devices { RAILS } else { 1 });
        self.start_worker(Some(ordinal), &placement, most)
    }

    fn start_for_host(&self, count: Option<usize>) -> Result<()> {
        let mut addresses = self.addresses();
        addresses.truncate(self.most_nics.unwrap_or(usize::MAX));
        let placements = self.machine.place_host(&addresses, count);
        let connections = self.most_nics.unwrap_or(1).div_ceil(placements.len());
        let most = if self.has_devices { RAILS } else { connections };
        placements
            .iter()
            .try_for_each(|placement| self.start_worker(None, placement, most).map(drop))
    }

    /// The kernels are loaded when the worker starts. Loading them later could wait for a stream
    /// that is waiting for us.
    fn load_kernels(&self, gpu: u32) -> Option<((GpuJobs, GpuThreads), bool)> {
        let load = || {
            let mut kernels = Kernels::new(gpu, self.settings.sms)?;
            let is_independent = kernel::check_independent(&mut kernels)?;
            if !is_independent {
                let why = "our copy kernels wait behind the application's streams. \
                           Raise CUDA_DEVICE_MAX_CONNECTIONS";
                if !self.settings.insists_on_kernels() {
                    return Err(err!(Unavailable, "{why}, or accept that by setting FANRAIL_RING"));
                }
                tracing::warn!("on GPU {gpu}, {why}");
            }
            let flush = Box::new(move || gpu::flush(Device::Cuda(gpu)));
            Ok((GpuJobs::new(kernels, flush)?, is_independent))
        };
        let is_needed = self.settings.ring != Some(0) || self.settings.may_copy_locally();
        is_needed
            .then(load)?
            .inspect_err(|why| tracing::warn!("GPU {gpu} has only the direct path: {why}"))
            .ok()
    }

    fn start_worker(
        &self,
        gpu: Option<u32>,
        placement: &Placement,
        most_nics: usize,
    ) -> Result<&Worker> {
        let addresses = self.addresses();
        let find = |pci| addresses.iter().position(|it| it == pci).map(|at| self.nics[at].clone());
        let nics: Vec<NicInfo> = match self.has_devices {
            true => placement.nics.iter().filter_map(find).take(most_nics).collect(),
            false => vec![self.nics[0].clone(); most_nics.min(RAILS)],
        };
        let nic_rates = NicRates::new(
            nics.iter().map(|nic| self.settings.nic_gbps.or(nic.gbps)),
            self.settings.nic_mops,
            &self.backend.info().capabilities,
        );
        let (kernels, kernels_are_independent) = gpu.and_then(|gpu| self.load_kernels(gpu)).unzip();
        let (kernels, gpu_threads) = kernels.unzip();
        let launch_waker = kernels.as_ref().map(|it| it.waker().clone());
        let mut threads = lock(&self.threads);
        let threads = threads.as_mut().ok_or_else(|| err!(Closed, "the engine has shut down"))?;
        let index = threads.len();
        let slot = self.workers.get(index);
        let slot =
            slot.ok_or_else(|| err!(LimitExceeded, "an engine has at most {WORKERS} workers"))?;

        let core = self.settings.pin.then(|| claim_core(&placement.cpus));
        let (cpu, numa) = (core.as_ref().map(|core| core.cpu()), placement.numa);
        gpu_threads.iter().zip(cpu).for_each(|(threads, cpu)| threads.avoid(cpu));
        let info = WorkerInfo { gpu, cpu, numa, nics: nics.clone() };
        let (id, tuning) = (index as WorkerId, self.settings.tuning);
        let (backend, rights) = (self.backend.clone(), self.rights.clone());
        let started = worker_thread::start(
            WorkerConfig { index, backend, nics, core, tuning, rights, kernels },
            ControlSupervisor(id, self.control.clone()),
        )?;
        threads.push(started.thread);
        lock(&self.gpu_threads).extend(gpu_threads);
        Ok(slot.get_or_init(|| Worker {
            id,
            info,
            mailbox: started.mailbox,
            lazy: LazyResources::default(),
            nic_rates,
            kernels_are_independent,
            launch_waker,
            registrar: started.registrar,
        }))
    }

    /// The worker that serves memory on this device unless the caller names others. Starts it if
    /// need be.
    pub fn worker_for(&self, device: Device) -> Result<&Worker> {
        let _starting = lock(&self.starting);
        let mut working = self.iter().filter(|worker| worker.registrar().is_ok());
        match (device, &self.settings.gpus) {
            (Device::Host, _) => {
                working.next().map_or_else(|| self.start_for_gpu(gpu::current().unwrap_or(0)), Ok)
            }
            (Device::Cuda(ordinal), named) => match working.find(|it| it.info.gpu == Some(ordinal))
            {
                Some(worker) => Ok(worker),
                None if named.is_none() => self.start_for_gpu(ordinal),
                None => {
                    Err(err!(InvalidArgument, "GPU {ordinal} is not among this engine's `gpus`"))
                }
            },
        }
    }

    /// The NICs that get a control endpoint: every one that a worker uses or may come to use, and
    /// at least two if there are that many.
    pub fn control_nics(&self) -> Vec<NicInfo> {
        let is_used =
            |nic: &NicInfo| self.iter().any(|it| it.info.nics.iter().any(|it| it.name == nic.name));
        let mut nics = self.nics.clone();
        nics.sort_by_key(|nic| !is_used(nic));
        let may_start_more = self.settings.gpus.is_none() && self.has_devices && gpu::count() > 0;
        if !may_start_more {
            let least = PRIMARY_ENDPOINTS.min(self.most_nics.unwrap_or(usize::MAX));
            nics.truncate(self.nics.iter().filter(|nic| is_used(nic)).count().max(least));
        }
        nics.truncate(CONTROL_ENDPOINTS);
        nics
    }

    pub fn iter(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter().map_while(OnceLock::get)
    }

    pub fn get(&self, id: usize) -> Option<&Worker> {
        self.workers.get(id)?.get()
    }

    pub fn send(&self, id: WorkerId, event: ToWorker) {
        // A worker's first event can reach the control thread a moment before the worker is listed
        // here.
        self.workers[usize::from(id)].wait().mailbox.send(WorkerRequest::ToWorker(event));
    }

    /// When this returns, every data endpoint is closed.
    pub fn stop(&self) {
        let threads = lock(&self.threads).take();
        self.iter().for_each(|worker| worker.mailbox.send(WorkerRequest::Stop));
        let rings = threads.into_iter().flatten().flat_map(|it| it.join().unwrap_or_default());
        lock(&self.rings).extend(rings);
    }

    /// Frees what the stopped workers have left. It can wait for the GPU and its driver.
    pub fn free(&self) {
        std::mem::take(&mut *lock(&self.gpu_threads)).into_iter().for_each(GpuThreads::join);
        lock(&self.rings).clear();
    }
}

impl Drop for WorkerPool {
    /// Stops the workers of an engine that failed to start.
    fn drop(&mut self) {
        self.stop();
        self.free();
    }
}
