#include "bindings/support/peer_memory.h"

#include <cstring>

#include "bindings/support/device.h"

// Aligned so that in host memory, where they follow each other, each starts on a whole line.
struct alignas(128) PeerMemory::Region {
  // The lanes' cells follow each other, and only the last lane is longer than kPeerCells.
  static constexpr int kCells = int(Lane::kAllReduce) * kPeerCells + kAllReduceCells;
  Mailbox inboxes[kMaxRanks - 1][kCells];
  WarpMailboxes warp_mailboxes;
  HcRelays relays;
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

PeerMemory::Region* PeerMemory::hosted(int rank) const {
  return static_cast<Region*>(host_.get()) + rank;
}

PeerStatus& PeerMemory::status(int rank) const {
  return (host_ ? hosted(rank) : region(rank))->status;
}

void PeerMemory::require_peer(int peer) const {
  if (peer < 0 || peer >= ranks_ || peer == rank_)
    throw py::value_error("peer must be another rank");
}

void PeerMemory::connect(int peer, std::shared_ptr<void> memory) {
  require_peer(peer);
  regions_[peer] = std::move(memory);
}

PeerLinks PeerMemory::links(Lane lane, int tensor_device) const {
  if (tensor_device != device_) throw py::value_error("tensors must be on the channel's device");
  const int first_cell = int(lane) * kPeerCells;
  PeerLinks links{{}, {}, region(rank_)->generations[first_cell], {}, rank_, ranks_};
  for (int peer = 0; peer < ranks_; ++peer) {
    links.statuses[peer] = &status(peer);
    if (peer == rank_) continue;
    const auto inbox = [&](int receiver, int sender) -> Mailbox* {
      Region* const home = is_hosted_[peer] ? hosted(receiver) : region(receiver);
      return home->inboxes[sender > receiver ? sender - 1 : sender] + first_cell;
    };
    links.inboxes[peer] = inbox(rank_, peer);
    const bool echoes = regions_[peer] == regions_[rank_];
    links.outboxes[peer] = echoes ? links.inboxes[peer] : inbox(peer, rank_);
  }
  return links;
}

WarpMailboxes* PeerMemory::warp_mailboxes() const { return &region(rank_)->warp_mailboxes; }

HcRelays* PeerMemory::relays() const { return &region(rank_)->relays; }

Partners PeerMemory::partners(const PartnerRanks& ranks) const {
  if (!ranks) return {};
  const auto [mate, counterpart] = *ranks;
  require_peer(mate), require_peer(counterpart);
  if (mate == counterpart) throw py::value_error("partners must be two ranks");
  return {mate, counterpart};
}

void PeerMemory::define(py::module_& module) {
  py::class_<PeerMemory>(module, "PeerMemory")
      .def(py::init<int, int, int>())
      .def_property_readonly_static("region_bytes",
                                    [](const py::object&) { return sizeof(Region); })
      // Address and size in bytes, by name.
      .def("parts",
           [](const PeerMemory& self) {
             Region& own = *self.region(self.rank_);
             const auto span = [](auto& part) { return std::pair(uintptr_t(&part), sizeof(part)); };
             return std::map<std::string, std::pair<uintptr_t, size_t>>{
                 {"all", span(own)},
                 {"generations", span(own.generations)},
                 {"missing", span(self.status(self.rank_).missing)},
                 {"patience_ms", span(self.status(self.rank_).patience_ms)}};
           })
      .def("handle",
           [](const PeerMemory& self) {
             const CUipcMemHandle handle = Device::at(self.device_).share(self.region(self.rank_));
             return py::bytes(handle.reserved, sizeof(handle));
           })
      .def("map",
           [](PeerMemory& self, int peer, const std::string& bytes) {
             CUipcMemHandle handle;
             if (bytes.size() != sizeof(handle)) throw py::value_error("handle must be 64 bytes");
             std::memcpy(&handle, bytes.data(), sizeof(handle));
             self.connect(peer, Device::at(self.device_).map(handle));
           })
      // `file` has a cleared region for each rank.
      .def("map_host",
           [](PeerMemory& self, int file, const std::vector<int>& peers) {
             for (const int peer : peers) self.require_peer(peer);
             self.host_ = Device::at(self.device_).pin(file, self.ranks_ * sizeof(Region));
             for (const int peer : peers) self.is_hosted_[peer] = true;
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
        if (rank == self.rank_) self.host_.reset();
      });
}

static const Binding peer_memory_binding(&PeerMemory::define);
