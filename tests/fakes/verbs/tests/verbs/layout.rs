//! The bindings against the installed `<infiniband/verbs.h>`.

use ferrywire_test_support::{fields, headers};
use ferrywire_transport::verbs::Library;
use ferrywire_transport::verbs::sys::*;

#[test]
fn sizes_offsets_and_constants_match_the_header() {
    let mut checks = fields! { "";
        Device as "struct ibv_device" [<=] { node_type transport_type name }
        ContextOps as "struct ibv_context_ops" [==] { poll_cq req_notify_cq post_send post_recv }
        Context as "struct ibv_context" [<=] { device ops cmd_fd async_fd num_comp_vectors }
        Pd as "struct ibv_pd" [<=] { context }
        Mr as "struct ibv_mr" [==] { context pd addr length handle lkey rkey }
        CompChannel as "struct ibv_comp_channel" [<=] { context fd }
        Cq as "struct ibv_cq" [<=] { context }
        Qp as "struct ibv_qp" [<=] { context qp_context pd send_cq recv_cq srq handle qp_num }
        DeviceAttr as "struct ibv_device_attr" [==] {
            max_mr_size max_qp max_qp_wr max_sge max_sge_rd max_cqe max_qp_rd_atom
            max_qp_init_rd_atom vendor_id atomic_cap
        }
        PortAttr as "struct ibv_port_attr" [>=] {
            state max_mtu active_mtu gid_tbl_len max_msg_sz pkey_tbl_len lid link_layer flags
        }
        AsyncEvent as "struct ibv_async_event" [==] { element event_type }
        Gid as "union ibv_gid" [==] { raw }
        GlobalRoute as "struct ibv_global_route" [==] {
            dgid flow_label sgid_index hop_limit traffic_class
        }
        AhAttr as "struct ibv_ah_attr" [==] { grh dlid sl src_path_bits static_rate is_global port_num }
        QpCap as "struct ibv_qp_cap" [==] {
            max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data
        }
        QpInitAttr as "struct ibv_qp_init_attr" [==] {
            qp_context send_cq recv_cq srq cap qp_type sq_sig_all
        }
        QpAttr as "struct ibv_qp_attr" [==] {
            qp_state path_mtu rq_psn sq_psn dest_qp_num qp_access_flags cap ah_attr
            pkey_index max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout
            retry_cnt rnr_retry
        }
        Ece as "struct ibv_ece" [==] { vendor_id options comp_mask }
        Sge as "struct ibv_sge" [==] { addr length lkey }
        SendWr as "struct ibv_send_wr" [==] {
            wr_id next sg_list num_sge opcode send_flags imm_data
            remote_addr = "wr.rdma.remote_addr" rkey = "wr.rdma.rkey"
        }
        AtomicWr as "struct ibv_send_wr" [==] {
            remote_addr = "wr.atomic.remote_addr" compare_add = "wr.atomic.compare_add"
            swap = "wr.atomic.swap" rkey = "wr.atomic.rkey"
        }
        RecvWr as "struct ibv_recv_wr" [==] { wr_id next sg_list num_sge }
        Wc as "struct ibv_wc" [==] { wr_id status opcode vendor_err byte_len }
    };
    for &(name, value) in CONSTANTS {
        checks += &headers::equal(&format!("IBV_{name}"), value as i64);
    }
    headers::check("libibverbs-dev", &["infiniband/verbs.h"], &[], &checks);
}

#[test]
fn the_installed_library_has_every_function() {
    let library = Library::shared().unwrap();
    assert!(library.reg_dmabuf_mr.is_some() && library.is_fork_initialized.is_some());
    assert!(library.query_ece.is_some() && library.set_ece.is_some());
}

#[test]
fn a_missing_or_wrong_library_says_what_to_install() {
    for (path, cause) in [("libibverbs-absent.so", "No such file"), ("libm.so.6", "lacks ibv_")] {
        // SAFETY: neither file has a symbol of libibverbs.
        let error = unsafe { Library::load(path.as_ref()) }.err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("install rdma-core"), "{error}");
    }
}
