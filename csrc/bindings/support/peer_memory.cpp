#include "bindings/support/peer_memory.h"

#include <cstring>

#include "bindings/support/device.h"

struct PeerMemory::Region {
  // The lanes' cells follow each other, and only the last lane is longer than kPeerCells.
  static constexpr int kCells = int(Lane::kAllReduce) * kPeerCells + kAllReduceCells;
  Mailbox inboxes[kMaxRanks - 1][kCells];
  unsigned generations[kCells][kMaxRanks];
  PeerStatus status;
};

PeerMemory::PeerMemory(int device, int rank, int ranks)
    : device_(device), rank_(rank), ranks_(ranks) {
  if (ranks < 2 || ranks > kMaxRanks || rank < 0 || rank >= ranks) {
    throw py::value_error("a channel must have 2 to 4 ranks, and rank must be one of them");
  }
  regions_[rank] = Device::at(device).allocate(sizeof(Region));
}

PeerMemory::Region* PeerMemory::region(int rank) const {
  if (!regions_[rank]) {
    throw py::value_error("the channel must be open and connected to rank " + std::to_string(rank));
  }
  return static_cast<Region*>(regions_[rank].get());
}

void PeerMemory::connect(int peer, std::shared_ptr<void> memory) {
  if (peer < 0 || peer >= ranks_ || peer == rank_)
    throw py::value_error("peer must be another rank");
  regions_[peer] = std::move(memory);
}

PeerLinks PeerMemory::links(Lane lane, int tensor_device) const {
  if (tensor_device != device_) throw py::value_error("tensors must be on the channel's device");
  const int first_cell = int(lane) * kPeerCells;
  const auto inbox = [&](int receiver, int sender) -> Mailbox* {
    return region(receiver)->inboxes[sender - (sender > receiver)] + first_cell;
  };
  PeerLinks links{{}, {}, region(rank_)->generations[first_cell], {}, rank_, ranks_};
  for (int peer = 0; peer < ranks_; ++peer) {
    links.statuses[peer] = &region(peer)->status;
    if (peer == rank_) continue;
    links.inboxes[peer] = inbox(rank_, peer);
    const bool echoes = region(peer) == region(rank_);
    links.outboxes[peer] = echoes ? links.inboxes[peer] : inbox(peer, rank_);
  }
  return links;
}

void PeerMemory::define(py::module_& module) {
  py::class_<PeerMemory>(module, "PeerMemory")
      .def(py::init<int, int, int>())
      // Address and size in bytes, by name.
      .def("parts",
           [](const PeerMemory& self) {
             Region& own = *self.region(self.rank_);
             const auto span = [](auto& part) { return std::pair(uintptr_t(&part), sizeof(part)); };
             return std::map<std::string, std::pair<uintptr_t, size_t>>{
                 {"all", span(own)},
                 {"generations", span(own.generations)},
                 {"missing", span(own.status.missing)},
                 {"patience_ms", span(own.status.patience_ms)}};
           })
      .def("handle",
           [](const PeerMemory& self) {
             const IpcHandle handle = Device::at(self.device_).share(self.region(self.rank_));
             return py::bytes(handle.bytes, sizeof(handle));
           })
      .def("map",
           [](PeerMemory& self, int peer, const std::string& bytes) {
             IpcHandle handle;
             if (bytes.size() != sizeof(handle)) throw py::value_error("handle must be 64 bytes");
             std::memcpy(&handle, bytes.data(), sizeof(handle));
             self.connect(peer, Device::at(self.device_).map(handle));
           })
      // For a peer in this process. With itself as the peer, a rank receives what it sends.
      .def("attach",
           [](PeerMemory& self, int peer, const PeerMemory& other) {
             if (other.device_ != self.device_) throw py::value_error("peer must share the device");
             self.connect(peer, other.regions_[other.rank_]);
             self.cohabitants_ += &other != &self;
           })
      .def("release", [](PeerMemory& self, int rank) {
        if (rank >= 0 && rank < self.ranks_) self.regions_[rank].reset();
      });
}

static const Binding binding(&PeerMemory::define);
