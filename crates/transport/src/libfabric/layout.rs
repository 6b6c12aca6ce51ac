use ferrywire_test_support::{constants, fields, headers::check};

use super::sys::*;

#[test]
fn bindings_match_the_installed_headers() {
    let checks = [
        fields! { "struct ";
            fi_info { next caps mode addr_format src_addrlen src_addr tx_attr rx_attr ep_attr domain_attr fabric_attr }
            fi_tx_attr { op_flags inject_size size }
            fi_rx_attr { size }
            fi_ep_attr { r#type protocol max_msg_size }
            fi_domain_attr { name threading data_progress resource_mgmt av_type mr_mode mr_key_size ep_cnt }
            fi_fabric_attr { prov_name }
            fid { ops }
            fi_ops { close bind control }
            fid_fabric { ops }
            fi_ops_fabric { domain trywait }
            fid_domain { ops mr }
            fi_ops_domain { av_open cq_open endpoint }
            fi_ops_mr { regattr }
            fid_mr { mem_desc key }
            fid_av { ops }
            fi_ops_av { insert }
            fid_cq { ops }
            fi_ops_cq { read readerr sread strerror }
            fid_ep { ops cm rma tagged }
            fi_ops_ep { getopt setopt }
            fi_ops_cm { getname }
            fi_ops_tagged { recvmsg sendmsg inject }
            fi_ops_rma { readmsg writemsg }
            fi_mr_attr [>=] { mr_iov iov_count access offset requested_key iface device }
            fi_av_attr [>=] { r#type count }
            fi_cq_attr [>=] { size flags format wait_obj }
            fi_cq_msg_entry [==] { op_context len }
            fi_cq_err_entry [>=] { op_context err prov_errno err_data }
            fi_msg_tagged [>=] { msg_iov desc iov_count addr tag ignore context data }
            fi_rma_iov [>=] { addr len key }
            fi_msg_rma [>=] { msg_iov desc iov_count addr rma_iov rma_iov_count context data }
            fi_context2 [>=] {}
        },
        constants! {
            FI_RMA FI_TAGGED FI_READ FI_WRITE FI_RECV FI_SEND FI_REMOTE_READ FI_REMOTE_WRITE
            FI_COMPLETION FI_DELIVERY_COMPLETE FI_HMEM FI_CONTEXT FI_CONTEXT2 FI_SOURCE
            FI_ADDR_UNSPEC FI_MR_LOCAL FI_MR_RAW FI_MR_VIRT_ADDR FI_MR_ALLOCATED FI_MR_PROV_KEY
            FI_MR_ENDPOINT FI_MR_HMEM FI_SOCKADDR FI_SOCKADDR_IN6 FI_ADDR_STR FI_EP_RDM
            FI_THREAD_SAFE FI_RM_ENABLED FI_PROGRESS_MANUAL FI_CQ_FORMAT_MSG FI_WAIT_NONE
            FI_WAIT_FD FI_GETWAIT FI_ENABLE FI_OPT_ENDPOINT FI_HMEM_CUDA FI_HMEM_ROCR FI_EAVAIL
            FI_MORE FI_REMOTE_COMM FI_DIRECTED_RECV
        },
        "#if FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(1, 20)\n".into(),
        fields! { "struct "; fi_mr_dmabuf [>=] { fd offset len base_addr } },
        constants! {
            FI_MR_DMABUF FI_OPT_SHARED_MEMORY_PERMITTED FI_OPT_EFA_EMULATED_READ
            FI_OPT_EFA_EMULATED_WRITE FI_OPT_CUDA_API_PERMITTED
            FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES
        },
        "#endif\n".into(),
    ];
    let headers = ["rdma/fi_cm.h", "rdma/fi_rma.h", "rdma/fi_tagged.h", "rdma/fi_ext.h"];
    check("libfabric-dev", &headers, &[], &checks.concat());
}
