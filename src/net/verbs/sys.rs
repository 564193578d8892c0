//! The parts of libibverbs' ABI that we use, under its own names.
//!
//! The structs that the library allocates are declared up to the last field that we use. `abi_test`
//! checks every offset and constant against real headers.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::net::abi::abi;

/// A pointer that we never follow.
type Unused = *const c_void;

pub type ibv_ah = c_void;

/// `union ibv_gid`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ibv_gid(pub [u8; 16]);

/// The union `wr` of `ibv_send_wr`.
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub ud: DatagramTarget,
    size: [u64; 4],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

type Post<Queue, Request> =
    unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;

/// The calls of the data path, which the header reaches through this table. Its other entries have
/// had other names in older headers.
#[repr(C)]
pub struct ibv_context_ops {
    before_poll_cq: [Unused; 11],
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    before_post_srq_recv: [Unused; 7],
    pub post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    before_post_send: [Unused; 4],
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    rest: [Unused; 5],
}

abi! {
    const IBV_TRANSPORT_IB: c_int = 0;
    const IBV_PORT_DOWN: c_uint = 1;
    const IBV_PORT_ACTIVE: c_uint = 4;
    const IBV_PORT_ACTIVE_DEFER: c_uint = 5;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;
    const IBV_MTU_256: u8 = 1;
    const IBV_MTU_4096: u8 = 5;
    const IBV_GID_TYPE_ROCE_V1: u32 = 1;
    const IBV_GID_TYPE_ROCE_V2: u32 = 2;

    const IBV_ACCESS_LOCAL_WRITE: c_uint = 1;
    const IBV_ACCESS_REMOTE_WRITE: c_uint = 1 << 1;
    const IBV_ACCESS_REMOTE_READ: c_uint = 1 << 2;
    const IBV_ACCESS_RELAXED_ORDERING: c_uint = 1 << 20;

    const IBV_QPT_RC: c_uint = 2;
    const IBV_QPT_UD: c_uint = 4;

    const IBV_QPS_RESET: c_uint = 0;
    const IBV_QPS_INIT: c_uint = 1;
    const IBV_QPS_RTR: c_uint = 2;
    const IBV_QPS_RTS: c_uint = 3;
    const IBV_QPS_ERR: c_uint = 6;

    const IBV_QP_STATE: c_int = 1;
    const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
    const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
    const IBV_QP_PORT: c_int = 1 << 5;
    const IBV_QP_QKEY: c_int = 1 << 6;
    const IBV_QP_AV: c_int = 1 << 7;
    const IBV_QP_PATH_MTU: c_int = 1 << 8;
    const IBV_QP_TIMEOUT: c_int = 1 << 9;
    const IBV_QP_RETRY_CNT: c_int = 1 << 10;
    const IBV_QP_RNR_RETRY: c_int = 1 << 11;
    const IBV_QP_RQ_PSN: c_int = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
    const IBV_QP_SQ_PSN: c_int = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
    const IBV_QP_DEST_QPN: c_int = 1 << 20;

    const IBV_WR_RDMA_WRITE: c_uint = 0;
    const IBV_WR_RDMA_WRITE_WITH_IMM: c_uint = 1;
    const IBV_WR_SEND: c_uint = 2;
    const IBV_WR_RDMA_READ: c_uint = 4;
    const IBV_SEND_SIGNALED: c_uint = 1 << 1;

    const IBV_WC_SUCCESS: c_uint = 0;
    const IBV_WC_LOC_LEN_ERR: c_uint = 1;
    const IBV_WC_LOC_PROT_ERR: c_uint = 4;
    const IBV_WC_REM_INV_REQ_ERR: c_uint = 9;
    const IBV_WC_REM_ACCESS_ERR: c_uint = 10;
    const IBV_WC_RETRY_EXC_ERR: c_uint = 12;
    const IBV_WC_RNR_RETRY_EXC_ERR: c_uint = 13;
    const IBV_WC_RECV_RDMA_WITH_IMM: c_uint = 129;

    const IBV_EVENT_CQ_ERR: c_uint = 0;
    const IBV_EVENT_DEVICE_FATAL: c_uint = 8;
    const IBV_EVENT_PORT_ACTIVE: c_uint = 9;
    const IBV_EVENT_PORT_ERR: c_uint = 10;
    const IBV_EVENT_LID_CHANGE: c_uint = 11;
    const IBV_EVENT_PKEY_CHANGE: c_uint = 12;
    const IBV_EVENT_SRQ_ERR: c_uint = 14;
    const IBV_EVENT_CLIENT_REREGISTER: c_uint = 17;
    const IBV_EVENT_GID_CHANGE: c_uint = 18;

    struct ibv_device {
        _ops: [Unused; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
    }

    struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int,
        max_mcast_grp: c_int,
        max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int,
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    struct ibv_async_event {
        element: Unused,
        event_type: c_uint,
    }

    struct ibv_pd {
        context: *mut ibv_context,
    }

    struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: Unused,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
    }

    struct ibv_srq {
        context: *mut ibv_context,
    }

    struct ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    struct ibv_srq_init_attr {
        srq_context: Unused,
        attr: ibv_srq_attr,
    }

    struct ibv_qp {
        context: *mut ibv_context,
        qp_context: Unused,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
    }

    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    struct ibv_qp_init_attr {
        qp_context: Unused,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }

    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data: u32,
        wr: Target,
        qp_type: u32,
        bind_mw: [u64; 6],
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

/// Gives zeroed defaults to the structs that we allocate, and lists them for the ABI test.
macro_rules! ours {
    ($($struct:ident),*) => {
        $(impl Default for $struct {
            fn default() -> Self {
                // SAFETY: the struct holds only integers and raw pointers.
                unsafe { std::mem::zeroed() }
            }
        })*

        #[cfg(test)]
        pub const OURS: &[&str] = &[$(stringify!($struct)),*];
    };
}

ours!(
    ibv_device_attr,
    ibv_port_attr,
    ibv_gid_entry,
    ibv_async_event,
    ibv_srq_init_attr,
    ibv_qp_init_attr,
    ibv_ah_attr,
    ibv_qp_attr,
    ibv_sge,
    ibv_send_wr,
    ibv_recv_wr,
    ibv_wc
);
