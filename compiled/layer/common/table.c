#include "table.h"

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum { BUCKETS = 4093 };

static Node *buckets[BUCKETS];
static int was_used; /* A process that never built leaves the buckets' pages untouched. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void table_lock(void) { pthread_mutex_lock(&lock); }
void table_unlock(void) { pthread_mutex_unlock(&lock); }

/* A fork must not inherit the lock from a thread that it does not have. */
__attribute__((constructor)) static void guard_forks(void) {
  pthread_atfork(table_lock, table_unlock, table_unlock);
}

static Node **place_of(const void *handle) {
  Node **place = &buckets[(uintptr_t)handle % BUCKETS];
  while (*place && (*place)->handle != handle) place = &(*place)->next;
  return place;
}

void *table_find(const void *handle) {
  table_lock();
  Node *node = *place_of(handle);
  table_unlock();
  return node;
}

void table_add(Node *node) {
  Node **place = place_of(node->handle);
  node->next = *place ? (*place)->next : NULL;
  *place = node;
  __atomic_store_n(&was_used, 1, __ATOMIC_RELAXED);
}

void table_remove(Node *node) {
  Node **place = place_of(node->handle);
  if (*place == node) *place = node->next;
}

void table_visit(NodeKind kind, void (*visit)(Node *)) {
  if (!__atomic_load_n(&was_used, __ATOMIC_RELAXED) || pthread_mutex_trylock(&lock)) return;
  for (size_t i = 0; i < BUCKETS; i++)
    for (Node *node = buckets[i]; node; node = node->next)
      if (node->kind == kind) visit(node);
  table_unlock();
}
