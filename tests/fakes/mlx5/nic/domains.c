/* Protection domains, and the thread domains that give a queue pair a doorbell of its own. */
#include "nic.h"

static int thread_domains;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct domain *domain = calloc(1, sizeof *domain);
    *domain = (struct domain){.verbs.context = context, .protection = &domain->verbs};
    return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *verbs) {
    struct domain *domain = (struct domain *)verbs;
    if (domain->thread) {
        REQUIRE(!domain->thread->has_pair, "a parent domain was freed before its queue pair");
        domain->thread->has_parent = false;
    }
    free(domain);
    return 0;
}

static struct ibv_pd *add_parent(struct ibv_context *context, struct ibv_parent_domain_init_attr *wanted) {
    REQUIRE(wanted->comp_mask == 0, "this model takes no allocators");
    struct domain *domain = (struct domain *)ibv_alloc_pd(context);
    domain->protection = wanted->pd;
    domain->thread = (struct thread_domain *)wanted->td;
    domain->thread->has_parent = true;
    return &domain->verbs;
}

static struct ibv_td *add_thread_domain(struct ibv_context *context, struct ibv_td_init_attr *wanted) {
    REQUIRE(wanted->comp_mask == 0, "a thread domain has no options");
    if (!is_switched_on("TEST_NIC_OWN_DOORBELLS", true)) return errno = ENOMEM, NULL;
    struct thread_domain *thread = calloc(1, sizeof *thread);
    thread->verbs.context = context;
    __atomic_fetch_add(&thread_domains, 1, __ATOMIC_RELAXED);
    return &thread->verbs;
}

static int remove_thread_domain(struct ibv_td *thread) {
    REQUIRE(!((struct thread_domain *)thread)->has_parent, "a thread domain was freed before its parent domain");
    __atomic_fetch_sub(&thread_domains, 1, __ATOMIC_RELAXED);
    free(thread);
    return 0;
}

void offer_domains(struct verbs_context *context) {
    context->alloc_td = add_thread_domain;
    context->dealloc_td = remove_thread_domain;
    context->alloc_parent_domain = add_parent;
}

/* For tests. */
int test_nic_count_thread_domains(void) { return __atomic_load_n(&thread_domains, __ATOMIC_RELAXED); }
